"""Writing files so that a kill or a power cut leaves the old one or the new one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .events import Refusal


def flush(path: Path) -> None:
    """Returns when a file is on disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, and then moves that file to `path`."""
    draft = path.with_name(f"{path.name}.part")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    except OSError as cause:
        raise Refusal(f"cannot write {path}: {cause.strerror}") from cause
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Replaces a file whole."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
