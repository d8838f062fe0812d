"""Repacks the tarball that dist.sh made as a wheel, so that both hold the same binary. Prints the wheel's path."""

import base64
import csv
import hashlib
import io
import re
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# NVRTC's major version must be one that the driver supports. Its range is wide, because PyTorch pins one too.
EXTRAS = {
    "cuda": ["nvidia-cuda-nvrtc>=13,<14"],
    "cuda12": ["nvidia-cuda-nvrtc-cu12>=12.1,<13"],
    "train": ["torch>=2.13", "transformers>=5.27"],
}
# A manylinux wheel may count on these being on any system.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux[\w-]*)\.so\.\d+")


def platform_tag(binary: bytes, architecture: str) -> str:
    """The manylinux tag of the oldest glibc that has every symbol which the binary uses."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        command = ["readelf", "--wide", "--dynamic", "--version-info", file.name]
        listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", listing)
    if others := [name for name in needed if not SYSTEM_LIBRARY.fullmatch(name)]:
        raise SystemExit(f"the binary needs {', '.join(others)}, which a manylinux wheel cannot count on")
    minor = max(map(int, re.findall(r"\bGLIBC_2\.(\d+)", listing)))
    if "GLIBC_ABI_DT_RELR" in listing:
        minor = max(minor, 36)
    return f"manylinux_2_{minor}_{architecture}"


def read_tarball(path: Path) -> dict[str, bytes]:
    """Its files, by their paths below the top folder."""
    with tarfile.open(path) as archive:
        return {each.name.split("/", 1)[1]: file.read() for each in archive if (file := archive.extractfile(each))}


def metadata(version: str, licences: list[str], readme: bytes) -> bytes:
    lines = [
        "Metadata-Version: 2.4",
        "Name: ws-host",
        f"Version: {version}",
        "Summary: An OpenAI-compatible LLM server steered by WebAssembly guests",
        "Description-Content-Type: text/markdown",
        *(f"License-File: {name}" for name in licences),
    ]
    for extra, requirements in EXTRAS.items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {requirement}; extra == "{extra}"' for requirement in requirements]
    return "\n".join([*lines, "", ""]).encode() + readme


def record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        rows.writerow([name, f"sha256={digest}", len(content)])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()


def write_wheel(folder: Path, version: str, architecture: str, packed: dict[str, bytes]) -> Path:
    stem, tag = f"ws_host-{version}", f"py3-none-{platform_tag(packed['ws-host'], architecture)}"
    licences = sorted(name for name in packed if name == "LICENSE" or name.startswith("third-party/"))
    # The binary is itself the script, so no interpreter stands between it and its signals.
    script, info = f"{stem}.data/scripts/ws-host", f"{stem}.dist-info"
    files = {script: packed["ws-host"]}
    files |= {
        f"{stem}.data/data/share/ws-host/{name}": packed[name] for name in sorted({*packed} - {"ws-host", *licences})
    }
    files |= {f"{info}/licenses/{name}": packed[name] for name in licences}
    files[f"{info}/METADATA"] = metadata(version, licences, packed["README.md"])
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: ws-host\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    files[f"{info}/RECORD"] = record(files, f"{info}/RECORD")

    # One with another tag would make `dist/*.whl` ambiguous.
    for stale in folder.glob(f"{stem}-*.whl"):
        stale.unlink()
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name == script else 0o100644) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def main() -> None:
    # Not tomllib, which the system's Python may be too old for.
    version = re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0]
    prefix = f"ws-host-{version}-"
    tarballs = list((ROOT / "dist").glob(f"{prefix}*-linux-gnu.tar.gz"))
    if len(tarballs) != 1:
        raise SystemExit(f"expected one tarball of {version} in dist/, found {len(tarballs)}; `make dist` packs it")
    architecture = tarballs[0].name.removeprefix(prefix).split("-")[0]
    # Cargo's 1.0.0-rc1 is Python's 1.0.0rc1.
    wheel = write_wheel(ROOT / "dist", version.replace("-", ""), architecture, read_tarball(tarballs[0]))
    print(wheel.relative_to(ROOT))


if __name__ == "__main__":
    main()
