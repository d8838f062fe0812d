"""llama.cpp's converter, quantiser and server."""

import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from .paths import TOOLS, required
from .server import eventually

LLAMA_SERVER = TOOLS / "llama" / "bin" / "llama-server"

# The converter knows a pre-tokenizer by a hash of what real vocabularies give, so it has to be told a tiny one's.
_CONVERT = """
import sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
from conversion.base import TextModel
jobs = sys.argv[2:]
for folder, out, pre in zip(jobs[::3], jobs[1::3], jobs[2::3]):
    TextModel.get_vocab_base_pre = lambda *_: pre
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", out]
    convert_hf_to_gguf.main()
"""


def convert_tiny(jobs: list[tuple[Path, Path, str]]):
    """Converts each (folder, GGUF file, pre-tokenizer) to F32, in one process because its imports are slow."""
    converter = required(TOOLS / "llama-convert" / "convert_hf_to_gguf.py")
    command = [sys.executable, "-c", _CONVERT, converter.parent, *(part for job in jobs for part in job)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def tool(name):
    path = LLAMA_SERVER.with_name(name)
    if not path.exists():
        pytest.skip(f"{name} is not installed")
    return path


def converted(snapshot, kind):
    """The GGUF of that type, which is kept between runs under the snapshot's revision."""
    path = TOOLS / "gguf" / snapshot.name / f"SmolLM2-135M-{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind == "F16":
        converter = required(TOOLS / "llama-convert" / "convert_hf_to_gguf.py")
        command = [sys.executable, converter, snapshot, "--outtype", "f16", "--outfile", partial]
    else:
        command = [tool("llama-quantize"), converted(snapshot, "F16"), partial, kind]
    subprocess.run(command, check=True)
    return partial.rename(path)


@contextmanager
def llama_server(model, *arguments):
    """A client of llama.cpp's server, with its cache in F32."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = [LLAMA_SERVER, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "256", *exact, *arguments]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):

        def is_ready():
            assert process.poll() is None, "llama-server has exited"
            with suppress(httpx.TransportError):
                return client.get("/health").status_code == 200

        try:
            eventually(is_ready, "llama-server")
            yield client
        finally:
            process.kill()
