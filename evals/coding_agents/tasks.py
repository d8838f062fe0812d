"""What each client is asked, the calls that the guest makes for it, and how success is told."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import clients

SOURCE = "code.txt"
PATCH = "*** Begin Patch\n*** Add File: note.txt\n+patched\n*** End Patch\n"


@dataclass
class Task:
    client: Callable[[str, str | None, str, Path], clients.Outcome]
    # Codex chooses its tools by this name. The server answers to any.
    model: str | None
    prompt: str
    calls: list[tuple[str, dict[str, str] | str]]
    # What the answer must quote from the results, besides the code.
    quotes: list[str] = field(default_factory=list)
    writes: dict[str, str] = field(default_factory=dict)

    def problems(self, url: str, folder: Path) -> list[str]:
        """Runs the client in a new folder. The guest can learn the code only from a tool that really read it."""
        code = secrets.token_hex(8)
        folder.mkdir()
        (folder / SOURCE).write_text(f"{code}\n")
        done = self.client(url, self.model, self.prompt, folder)

        found = [f"the client exited with {done.returncode}"] if done.returncode else []
        found += [f"the answer lacks {text!r}" for text in [code, *self.quotes] if text not in done.stdout]
        for name, text in self.writes.items():
            if not (folder / name).is_file() or (folder / name).read_text() != text:
                found.append(f"{name} was not written")
        return [*found, done.stdout, done.stderr] if found else []


def tasks(scratch: Path) -> dict[str, Task]:
    """Each is to be run in the folder of its name in `scratch`."""
    read = {"cmd": f"cat {SOURCE}"}
    return {
        "claude-code": Task(
            clients.claude_code,
            "gpt-oss-20b",
            f"Tell me the code in {SOURCE}.",
            [("Read", {"file_path": str(scratch / "claude-code" / SOURCE)})],
        ),
        "codex-namespace": Task(
            clients.codex,
            "gpt-oss-20b",
            f"Read {SOURCE}, and look up your goal.",
            [("exec_command", read), ("goals__get_goal", {})],
            quotes=["remainingTokens"],
        ),
        "codex-patch": Task(
            clients.codex,
            "gpt-5.5",
            f"Read {SOURCE}, and add note.txt.",
            [("exec_command", read), ("apply_patch", PATCH)],
            quotes=["A note.txt"],
            writes={"note.txt": "patched\n"},
        ),
        "codex-default": Task(
            clients.codex,
            None,
            f"Print {SOURCE} from a script.",
            [("exec", f"text(await tools.exec_command({json.dumps(read)}))")],
        ),
    }
