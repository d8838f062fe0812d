"""Runs a command with an emulated GPU: `python3 tests/cuda/emulator ws-host selftest --only qwen3`."""

import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def build():
    """The folder of the stand-in driver, which also keeps the kernels that it has compiled."""
    files = sorted(path for path in HERE.iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files) + bytes(HERE))
    tools = Path(os.environ.get("TOOLS", Path.home() / ".cache/ws-host-dev"))
    folder = tools / "emulator" / digest.hexdigest()[:16]
    if not (folder / "libcuda.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        compiler = shlex.join([sys.executable, "-S", str(HERE / "compile.py")])
        partial = folder / f"libcuda.{os.getpid()}"
        flags = "-std=c++20 -O2 -mavx2 -mfma -mf16c -shared -fPIC -fno-semantic-interposition"
        subprocess.run(
            ["g++", *flags.split(), "-Wl,-soname,libcuda.so", "-o", partial, *HERE.glob("*.cpp")]
            + [f'-DFOLDER="{folder}"', f'-DCOMPILER="{compiler}"'],
            check=True,
        )
        partial.replace(folder / "libcuda.so")
    return folder


if __name__ == "__main__":
    folder = build()
    os.environ["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    os.environ["WS_NVRTC"] = str(folder / "libcuda.so")
    os.environ["XDG_CACHE_HOME"] = str(folder)
    os.execvp(sys.argv[1], sys.argv[1:])
