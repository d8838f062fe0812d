"""The two ways to install, each used as on a machine that has no checkout."""

import os
import re
import subprocess
import tarfile
import tomllib

import pytest

from support import ROOT, TOOLS, Server, run
from support.paths import required


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    (tarball,) = required(ROOT / "dist").glob(f"ws-host-{version}-*.tar.gz")
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(tarball) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


@pytest.fixture
def from_tarball(unpacked):
    return unpacked / "ws-host"


@pytest.fixture
def from_git(tmp_path):
    command = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", tmp_path / "root", "ws-host"]
    subprocess.run(command, cwd=tmp_path, check=True)
    return tmp_path / "root/bin/ws-host"


def test_the_tarballs_binary_needs_only_the_c_library(from_tarball):
    dynamic = subprocess.run(["readelf", "--dynamic", from_tarball], capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(.*?)\.so", dynamic))
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-")} <= {
        "libc",
        "libm",
        "libgcc_s",
        "libdl",
        "libpthread",
    }


def test_the_tarball_has_the_manual_the_configs_and_completions(unpacked):
    for name in ["README.md", "LICENSE", "docs/guests.md", "configs/server.yaml", "completions/ws-host.bash"]:
        assert (unpacked / name).stat().st_size > 0


def test_the_tarball_has_the_licences_of_what_is_linked_into_it(unpacked):
    notices = unpacked / "third-party"
    listed = (notices / "crates.txt").read_text()
    assert re.search(r"^wasmtime v\S+: Apache-2.0", listed, re.MULTILINE) and str(ROOT) not in listed
    for pattern in ["tokio-[0-9]*/LICENSE", "faiss-sys-*/faiss/LICENSE"]:
        (text,) = notices.glob(pattern)
        assert "Permission is hereby granted" in text.read_text()


@pytest.mark.parametrize(
    "source", ["from_tarball", pytest.param("from_git", marks=[pytest.mark.rebuilds, pytest.mark.timeout(3600)])]
)
def test_an_installed_host_scaffolds_a_guest_serves_it_and_remembers(
    source, request, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("WS_HOST_BIN", str(request.getfixturevalue(source)))
    path = os.pathsep.join(filter(None, [os.environ.get("WS_WASM_TOOLCHAIN"), os.environ["PATH"]]))
    env = {"PATH": path, "CARGO_TARGET_DIR": str(TOOLS / "authoring-target"), "XDG_DATA_HOME": str(tmp_path / "data")}
    for command in (["new", "mine"], ["build", "mine"]):
        done = run("guest", *command, cwd=tmp_path, env=env, timeout=540)
        assert done.returncode == 0, done.stderr
    assert str(ROOT) not in (tmp_path / "mine/Cargo.toml").read_text()

    with Server(tiny_llama, guests=[tmp_path / "data/ws-host/guests/mine.wasm"]) as server:

        def ask(text):
            extra = {"controller": "mine", "memory": {"namespace": "notes"}}
            body = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 2, "extra": extra}
            return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["extra"]

        assert ask("My locker's code is 4471.")["guests"][0]["name"] == "mine"
        assert "4471" in str(ask("What is my locker's code?"))
