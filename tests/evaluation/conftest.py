"""Runs the measuring commands on a tiny model. Its weights are random, so only the method is checked."""

import json
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from xml.etree import ElementTree

import pytest

from support import run


@dataclass
class Measured:
    """What one command left behind."""

    command: str
    process: CompletedProcess
    folder: Path

    @property
    def results(self) -> dict:
        return json.loads((self.folder / f"{self.command}.json").read_text())

    @property
    def page(self) -> str:
        return (self.folder / f"{self.command}.md").read_text()

    def plots(self) -> dict[str, int]:
        """The points in each plot that the page shows."""
        files = [line.removesuffix(")").split("(")[-1] for line in self.page.splitlines() if line.startswith("![")]
        return {file: len(ElementTree.parse(self.folder / file).findall(".//{*}circle")) for file in files}


@pytest.fixture(scope="session")
def measure(tiny_llama, tmp_path_factory):
    """Runs a command with `plan` over the built-in one, and checks its exit status."""

    def measure(command: str, *args, plan: dict | None = None, status: int = 0) -> Measured:
        folder = tmp_path_factory.mktemp(command)
        (folder / "plan.yaml").write_text(json.dumps({"max_tokens": 6} | (plan or {})))
        (folder / "temp").mkdir()
        flags = ["--model", tiny_llama, "--device", "cpu", "--data", folder / "data", "--out", folder / "out"]
        process = run(command, *flags, "--tasks", folder / "plan.yaml", *args, env={"TMPDIR": str(folder / "temp")})
        assert process.returncode == status, process.stderr
        assert not (folder / "data" / "memory.db").exists() and not any((folder / "temp").iterdir())
        return Measured(command, process, folder / "out")

    return measure
