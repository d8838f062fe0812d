"""The three ways to install, each used as on a machine that has no checkout."""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement

from support import ROOT, TOOLS, Server, run
from support.paths import required

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
FROM_GIT = pytest.param("from_git", marks=[pytest.mark.rebuilds, pytest.mark.timeout(3600)])


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    (tarball,) = required(ROOT / "dist").glob(f"ws-host-{VERSION}-*.tar.gz")
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(tarball) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


@pytest.fixture
def from_tarball(unpacked):
    return unpacked / "ws-host"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A new environment that has only the wheel."""
    (wheel,) = required(ROOT / "dist").glob(f"ws_host-{VERSION.replace('-', '')}-*.whl")
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-index", wheel], cwd=folder, check=True)
    return folder


@pytest.fixture
def installed(venv):
    (site_packages,) = venv.glob("lib/python3*/site-packages")
    (found,) = distributions(name="ws-host", path=[str(site_packages)])
    return found


@pytest.fixture
def from_wheel(venv):
    return venv / "bin/ws-host"


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("cargo")
    command = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", tmp_path / "root", "ws-host"]
    # In a shared target folder, cargo would take the crates that it built from an earlier commit.
    subprocess.run([*command, "--target-dir", tmp_path / "target"], cwd=tmp_path, check=True)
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


def test_the_wheel_has_the_tarballs_binary_configs_and_licences(venv, installed, from_wheel, unpacked):
    assert from_wheel.read_bytes() == (unpacked / "ws-host").read_bytes()
    assert (venv / "share/ws-host/configs/server.yaml").read_text() == (unpacked / "configs/server.yaml").read_text()
    for name in ["LICENSE", "third-party/crates.txt"]:
        assert name in installed.metadata.get_all("License-File")
        assert installed.read_text(f"licenses/{name}") == (unpacked / name).read_text()


def test_the_wheels_tag_names_the_newest_glibc_that_its_binary_uses(installed, from_wheel):
    symbols = subprocess.run(["objdump", "-T", from_wheel], capture_output=True, text=True, check=True).stdout
    newest = max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols)))
    assert f"Tag: py3-none-manylinux_2_{newest}_{os.uname().machine}\n" in installed.read_text("WHEEL")


@pytest.mark.parametrize("extra, names", [("cuda", {"nvidia-cuda-nvrtc"}), ("train", {"torch", "transformers"})])
def test_an_extra_allows_the_versions_that_the_tests_use(installed, extra, names):
    wanted = [each for each in map(Requirement, installed.requires) if each.marker.evaluate({"extra": extra})]
    assert {each.name for each in wanted} == names
    for each in wanted:
        assert next(iter(distributions(name=each.name))).version in each.specifier


@pytest.mark.parametrize("source", ["from_wheel", "from_tarball", FROM_GIT])
def test_an_installed_host_answers_the_readmes_example(source, request, smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("WS_HOST_BIN", str(request.getfixturevalue(source)))
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    (question,) = re.findall(r'"content": "(.*?)"', example)
    assert "http://127.0.0.1:8000" in example

    with Server(smollm2, {"model.quantize": "Q8_0"}) as server:
        assert "blue" in server.chat(question, max_tokens=40)["choices"][0]["message"]["content"]
        command = [sys.executable, "-c", example.replace("http://127.0.0.1:8000", server.url)]
        answer = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "sky" in answer and "blue" not in answer


@pytest.mark.parametrize("source", ["from_tarball", FROM_GIT])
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
