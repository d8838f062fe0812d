"""Has the real Codex CLI and Claude Code finish tasks that need tools, with a guest forcing a tiny model's words."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from local_server import BINARY, TOOLS, serving

from . import clients
from .tasks import Task, tasks

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SAVE_MODEL = """
import pathlib, sys
from support import tiny
tiny.gpt_oss(full_vocabulary=True).save(pathlib.Path(sys.argv[1]), pack_experts=True)
"""


def prepare(scratch: Path, chosen: dict[str, Task]) -> list[str]:
    """Makes the tests' tiny gpt-oss and the guest, with the tests' tools, and gives the flags that serve them."""
    programs, model, guests = TOOLS / "python/bin", scratch / "tiny-gpt-oss", scratch / "guests"
    if not (programs / "componentize-py").exists():
        raise SystemExit("the tests' tools are missing; run `make setup`")
    subprocess.run([programs / "python", "-c", SAVE_MODEL, model], cwd=ROOT / "tests", check=True)
    guests.mkdir()
    world = ["--quiet", "--wit-path", str(ROOT / "wit"), "--world", "controller"]
    build = ["componentize", "scripted", "--output", str(guests / "scripted.wasm")]
    subprocess.run([programs / "componentize-py", *world, *build], cwd=HERE, check=True)

    # These clients send no `extra`, so the guest is a required one.
    required = [{"name": "scripted", "options": {task.prompt: task.calls for task in chosen.values()}}]
    flags = ["--model", str(model), "--device", "cpu", "--guests", str(guests), "--data", str(scratch / "data")]
    return [*flags, "--set", f"guests.required={json.dumps(required)}"]


def main() -> int:
    names = list(tasks(Path()))
    parser = argparse.ArgumentParser(prog="evals/coding_agents", description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default=BINARY)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="TASK", help=", ".join(names))
    args = parser.parse_args()

    clients.install()
    failed = False
    # Codex will not set up its helpers under the system's temporary folder.
    with tempfile.TemporaryDirectory(prefix="scratch.", dir=TOOLS) as folder:
        scratch = Path(folder).resolve()
        chosen = {name: task for name, task in tasks(scratch).items() if name in args.only}
        with serving(args.binary, prepare(scratch, chosen)) as url:
            for name, task in chosen.items():
                problems = task.problems(url, scratch / name)
                print(f"{name}: {'FAILED' if problems else 'passed'}", flush=True)
                if problems:
                    failed = True
                    print(*problems, sep="\n", file=sys.stderr)
    return int(failed)
