"""Controllers that misbehave in mid-stream. Each must end its own request, with an error that says why."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from . import streams, wasm
from .client import Client, Refused
from .tally import Event, Invariant, Violation

STEP = 3
PAGE_BYTES = 1 << 16

SPIN = wasm.LOOP + wasm.REPEAT + wasm.END
# Each new page is written to, so that it is resident.
NEW_PAGE = wasm.constant(1) + wasm.MEMORY_GROW + wasm.constant(PAGE_BYTES) + wasm.MULTIPLY
HOARD = wasm.LOOP + NEW_PAGE + wasm.constant(1) + wasm.constant(PAGE_BYTES) + wasm.MEMORY_FILL + wasm.REPEAT + wasm.END


@dataclass(frozen=True)
class Fault:
    name: str
    instructions: bytes
    # What the error must mention.
    cause: str

    def install(self, folder: Path) -> None:
        (folder / f"{self.name}.wasm").write_bytes(wasm.controller(STEP, self.instructions))

    def provoke(self, client: Client, random: Random) -> None:
        try:
            streams.read(client, streams.completion(random, {"name": self.name}))
        except Refused as error:
            if error.code == "guest_error" and f"`{self.name}`" in error.message and self.cause in error.message:
                return
            raise
        raise Violation(Invariant.AS_DOCUMENTED, f"a request under the guest `{self.name}` succeeded")


FAULTS = {
    Event.SPIN: Fault("spin", SPIN, "step_fuel"),
    Event.TRAP: Fault("trap", wasm.UNREACHABLE, "unreachable"),
    Event.HOARD: Fault("hoard", HOARD, "memory_mib"),
}
