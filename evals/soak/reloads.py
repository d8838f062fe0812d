"""Changes a guest and the config under running streams, and checks what the next request gets."""

import json
import signal
from hashlib import sha256
from pathlib import Path
from random import Random

from reload_latency import GUEST, variant

from . import streams
from .client import Client, Json
from .process import Process
from .tally import Invariant, Violation

NAME = "reloaded"
# A `phrase-ban` that finds nothing to ban.
CONTROLLER = {"name": NAME, "options": {"phrases": ["@@@"]}}


class Reloads:
    """For one thread. Between its calls, the guest's file and the config are whole."""

    def __init__(self, guests: Path, config: Path) -> None:
        self._file, self._config = guests / f"{NAME}.wasm", config
        self._original = self._good = GUEST.read_bytes()
        self._versions = 0
        self._file.write_bytes(self._good)
        self._config.write_text("{}")

    def save_guest(self, process: Process, random: Random) -> None:
        save = random.choice([Path.write_bytes, _save_by_rename])
        save(self._file, self._next_version())
        self._await_good(process.client)
        self._check_served(process.client, random)

    def upload_guest(self, process: Process, random: Random) -> None:
        process.client.put(f"/v1/guests/{NAME}", self._next_version())
        self._check_served(process.client, random)

    def break_guest(self, process: Process, random: Random) -> None:
        """The last good version must stay in use."""
        client, half_written = process.client, self._good[: random.randrange(100, len(self._good) // 2)]
        self._file.write_bytes(random.choice([half_written, half_written, random.randbytes(4096), b""]))
        client.wait_for("a broken guest's error to be listed", lambda: _row(client)["error"])
        self._check_served(client, random)
        self._file.write_bytes(self._good)
        self._await_good(client)

    def change_config(self, process: Process, random: Random) -> None:
        client, profile = process.client, f"soak-{random.getrandbits(32)}"
        _save_by_rename(self._config, json.dumps({"profiles": {profile: {"trace": True}}}).encode())
        if random.random() < 0.5:
            process.send(signal.SIGHUP)
        client.wait_for("a new profile to be listed", lambda: profile in json.dumps(client.get("/v1/models")))

    def _next_version(self) -> bytes:
        self._versions += 1
        self._good = variant(self._original, self._versions)
        return self._good

    def _await_good(self, client: Client) -> None:
        wanted = {"sha256": sha256(self._good).hexdigest(), "error": None}
        client.wait_for("a saved guest to go live", lambda: wanted.items() <= _row(client).items())

    def _check_served(self, client: Client, random: Random) -> None:
        guests = streams.read(client, streams.completion(random, CONTROLLER))["guests"]
        ran, wanted = [guest["sha256"] for guest in guests if guest["name"] == NAME], sha256(self._good).hexdigest()
        if ran != [wanted]:
            raise Violation(Invariant.AS_DOCUMENTED, f"expected version {wanted} of a reloaded guest, found {ran}")


def _row(client: Client) -> Json:
    return next((row for row in client.get("/v1/guests")["data"] if row["name"] == NAME), {"error": None})


def _save_by_rename(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)
