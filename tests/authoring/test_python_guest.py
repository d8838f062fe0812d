"""Guests in a second language, which import WASI."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

EXAMPLE = "guests/examples/python"
# Makes the tiny Llama write nothing but full stops.
FULL_STOPS = {"13": 100}

FILE_READER = """
import json, os, sys
from wit_world import exports
from wit_world.imports import request

def attempt(path, mode):
    try:
        open(path, mode).close()
        return "opened"
    except OSError:
        return "refused"

class Lifecycle(exports.Lifecycle):
    def start(self, options):
        print("a line from the guest", file=sys.stderr, flush=True)
        for path, mode in json.loads(options)["open"]:
            request.note("open", json.dumps(attempt(path, mode)))
        request.note("variable", json.dumps(os.environ.get("SET_FOR_THE_SERVER")))

class Control(exports.Control):
    def step(self, now): pass
    def finish(self, reason): pass
"""


def build(workbench: Path, source: str | None = None) -> Path:
    """Runs the README's command on the example, or on another source in its place."""
    shutil.copytree(ROOT / "wit", workbench / "wit")
    example = shutil.copytree(ROOT / EXAMPLE, workbench / EXAMPLE)
    if source:
        (example / "app.py").write_text(source)
    program, *args = shlex.split((example / "README.md").read_text().split("```sh\n")[1].split("```")[0])
    subprocess.run([Path(sys.executable).with_name(program), *args], cwd=example, check=True)
    return example / "sentences.wasm"


def test_the_python_example_builds_as_its_readme_says_and_ends_a_reply(serve, tiny_llama, workbench):
    server = serve(tiny_llama, guests=[build(workbench)])

    def ask(sentences):
        extra = {"controller": {"name": "sentences", "options": {"sentences": sentences}}}
        return server.post("/v1/completions", prompt="Once", max_tokens=8, logit_bias=FULL_STOPS, extra=extra)

    assert ask(3).json()["choices"][0]["text"] == "..."
    refused = ask(0)
    assert refused.status_code == 400 and "a whole number above 0" in refused.text


def test_a_wasi_guest_writes_to_the_log_and_has_no_file_or_environment(serve, tiny_llama, workbench):
    server = serve(tiny_llama, guests=[build(workbench, FILE_READER)], env={"SET_FOR_THE_SERVER": "1"})
    present, absent = workbench / "present.txt", workbench / "absent.txt"
    present.write_text("hello")
    # The second is the guest's own file, from the server's working folder.
    attempts = [[str(present), "rb"], ["guests/sentences.wasm", "rb"], [str(absent), "wb"]]

    extra = {"controller": {"name": "sentences", "options": {"open": attempts}}, "trace": True}
    notes = server.complete("Once", max_tokens=1, extra=extra)["extra"]["trace"]["notes"]
    assert [note["value"] for note in notes] == ["refused"] * 3 + [None]
    assert not absent.exists()
    [line] = [json.loads(line) for line in server.logs().splitlines() if "a line from the guest" in line]
    assert (line["message"], line["guest"]) == ("a line from the guest", "sentences")
