"""A developer's machine: `ws-host` and a Rust toolchain on PATH, and an empty folder outside the checkout."""

import os
from pathlib import Path

import pytest

from support import TOOLS, binary
from support.server import environment


@pytest.fixture
def workbench(tmp_path) -> Path:
    folder = tmp_path / "workbench"
    folder.mkdir()
    return folder


@pytest.fixture
def developer_env(tmp_path) -> dict[str, str]:
    """Every new crate shares one target folder, so the SDK's dependencies are built once."""
    commands = tmp_path / "bin"
    commands.mkdir()
    (commands / "ws-host").symlink_to(binary())
    path = [str(commands), os.environ.get("WS_WASM_TOOLCHAIN"), os.environ["PATH"]]
    return environment(
        {
            "PATH": os.pathsep.join(filter(None, path)),
            "CARGO_TARGET_DIR": str(TOOLS / "authoring-target"),
            "XDG_DATA_HOME": str(tmp_path / "data"),
        }
    )
