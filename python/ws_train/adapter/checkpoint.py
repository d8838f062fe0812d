"""An unfinished adapter's state, in a file beside it that is replaced whole."""

import hashlib
import io
import json
import pickle
import zipfile
from dataclasses import asdict
from typing import Any

import torch

from ..events import Refusal
from ..files import replacing
from .job import Job

VERSION = 1
CONVERSATIONS = "the conversations (set model.harmony_date if their prompts hold today's date)"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()


class Checkpoint:
    """The place of a job's checkpoint, which may not exist."""

    def __init__(self, job: Job) -> None:
        self.path, data = job.out.with_suffix(".checkpoint.pt"), job.data
        # All that decides the results, under the names that the user knows.
        self.settings = {f"--{name.replace('_', '-')}": value for name, value in asdict(job.settings).items()}
        self.settings |= {f"hooks.{name}": value for name, value in asdict(job.hooks).items()}
        self.digests = {
            "the model": _digest([job.base.get("base_fingerprint"), job.base.get("base_sample")]),
            CONVERSATIONS: _digest([data.replies, data.held_out_replies]),
            "the anchors": _digest([data.anchors, data.held_out_anchors]),
        }

    def save(self, state: dict[str, Any]) -> None:
        """Replaces the file."""
        buffer = io.BytesIO()
        torch.save({"version": VERSION, "settings": self.settings, "digests": self.digests, "state": state}, buffer)
        with replacing(self.path) as draft:
            draft.write_bytes(buffer.getbuffer())

    def load(self) -> dict[str, Any] | None:
        """What was saved, if anything was. Another run's file is refused."""
        if not self.path.exists():
            return None
        try:
            # PyTorch does not look at the archive's checksums.
            with zipfile.ZipFile(self.path) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
            saved = torch.load(self.path, "cpu", weights_only=True)
            if saved["version"] != VERSION:
                raise self._refusal(f"expected format version {VERSION}, found {saved['version']}")
            settings, digests = saved["settings"], saved["digests"]
            state: dict[str, Any] = saved["state"]
        except OSError as cause:
            raise self._refusal(str(cause.strerror)) from cause
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, LookupError, TypeError) as cause:
            raise self._refusal("it is damaged, or is not an adapter's checkpoint") from cause
        pairs = {name: (settings.get(name), now) for name, now in self.settings.items()}
        changes = [f"{name} was {old} and is now {now}" for name, (old, now) in pairs.items() if old != now]
        changes += [f"{name} changed" for name, digest in self.digests.items() if digests.get(name) != digest]
        if changes:
            raise self._refusal("; ".join(changes))
        return state

    def remove(self) -> None:
        """Lets the next run start afresh."""
        self.path.unlink(missing_ok=True)

    def _refusal(self, cause: str) -> Refusal:
        return Refusal(f"cannot resume from {self.path}: {cause}. Delete it to start again")
