"""The two controllers of `probe-guest`, built once, and a server that has them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT, TOOLS, Server

CRATE = Path(__file__).with_name("probe-guest")
TARGET = "wasm32-unknown-unknown"


@pytest.fixture(scope="session")
def built() -> Path:
    """Cargo's output folder."""
    env = {name: value for name, value in os.environ.items() if "RUSTFLAGS" not in name}
    if toolchain := env.get("WS_WASM_TOOLCHAIN"):
        env |= {"PATH": toolchain + os.pathsep + env["PATH"], "RUSTC": str(Path(toolchain) / "rustc")}
    # Cargo keeps these versions, and drops the packages that this crate does not use.
    shutil.copy(ROOT / "guests" / "Cargo.lock", CRATE)
    # The authoring tests build there too, so the SDK's dependencies are built once.
    target_dir = TOOLS / "authoring-target"
    command = ["cargo", "build", "--release", "--lib", "--examples", "--target", TARGET, "--target-dir", target_dir]
    result = subprocess.run(command, cwd=CRATE, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return target_dir / TARGET / "release"


@pytest.fixture(scope="session")
def probe(built, tmp_path_factory) -> Path:
    """`probe.wasm`, which does what its options say."""
    return Path(shutil.copy(built / "probe_guest.wasm", tmp_path_factory.mktemp("guests") / "probe.wasm"))


@pytest.fixture(scope="session")
def stamp(built):
    """Gives the bytes of a controller that says the given version, in four digits."""
    original = (built / "examples" / "stamp.wasm").read_bytes()
    assert original.count(b"VERSION=0000") == 1
    return lambda version: original.replace(b"VERSION=0000", b"VERSION=%04d" % version)


@pytest.fixture(scope="session")
def probe_server(tiny_llama, probe):
    """Shared. `probe` has one asset, `greeting`."""
    assets = probe.with_suffix(".assets")
    assets.mkdir()
    (assets / "greeting").write_bytes(b"hi\x00")
    with Server(tiny_llama, {"model.precision": "f32"}, guests=[probe, assets]) as server:
        yield server
