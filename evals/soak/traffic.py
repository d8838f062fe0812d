"""What the clients do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from . import reloads, streams
from .client import Client, Json, Refused
from .disk import Disk
from .faults import FAULTS
from .ledger import Fact, Ledger, recall
from .tally import Event, Tally

T = TypeVar("T")

STREAMS = {
    Event.CHAT_STREAM: streams.chat,
    Event.COMPLETION_STREAM: streams.completion,
    Event.RESPONSE_STREAM: streams.response,
}
CONTROLLERS: list[Json] = [{"name": "default"}, reloads.CONTROLLER]
MIX = [*STREAMS] * 3 + [Event.DISCONNECT, Event.WRITE] * 3 + [Event.RECALL, *FAULTS]


def shuffled_rounds(random: Random, items: Sequence[T]) -> Iterator[T]:
    """Every item once, again and again, so that a short run misses none."""
    while True:
        yield from random.sample(items, len(items))


@dataclass(frozen=True)
class Traffic:
    tally: Tally
    ledger: Ledger
    disk: Disk

    def act(self, event: Event, client: Client, random: Random) -> None:
        """Makes one request of `MIX`, and counts it if the server answered as it should."""
        controller = random.choice(CONTROLLERS)
        if event == Event.WRITE:
            self.write(client, Fact.draw(random), streamed=random.random() < 0.5)
            return
        if event == Event.RECALL:
            if not (facts := self.ledger.acknowledged()):
                return
            recall(client, random.choice(facts))
        elif event == Event.DISCONNECT:
            streams.disconnect(client, random, controller)
        elif event in FAULTS:
            FAULTS[event].provoke(client, random)
        else:
            streams.read(client, STREAMS[event](random, controller))
        self.tally.count(event)

    def write(self, client: Client, fact: Fact, *, streamed: bool = False) -> bool:
        """Whether it was acknowledged. Only a full disk excuses a refusal, which must blame the disk."""
        changes = self.disk.changes
        try:
            self.ledger.write(client, fact, streamed=streamed)
        except Refused as error:
            if not (error.code == "memory_error" and "disk" in error.message and self.disk.was_full_since(changes)):
                raise
            self.tally.count(Event.REFUSED_WRITE)
            return False
        self.tally.count(Event.WRITE)
        return True
