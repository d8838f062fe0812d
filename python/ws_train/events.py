"""What the trainer tells ws-host: one JSON object on each line of standard output, from the first process only."""

import json
import os
from typing import Any


class Refusal(Exception):
    """A cause that the user can act on, which is reported without a traceback."""


def emit(event: str, **fields: Any) -> None:
    """Sends an event. Any process may report an error."""
    if event == "error" or int(os.environ.get("RANK", 0)) == 0:
        print(json.dumps({"event": event, **fields}) + "\n", end="", flush=True)


def say(text: str) -> None:
    """Has a line printed."""
    emit("print", text=text)


def progress(label: str, done: int, total: int, message: str = "") -> None:
    """Moves the progress bar."""
    emit("progress", label=label, done=done, total=total, message=message)
