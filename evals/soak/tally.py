"""The invariants, the kinds of event, and a run's record of both."""

import threading
from collections import Counter
from enum import StrEnum


class Invariant(StrEnum):
    NO_CRASH = "no crash"
    NO_HANG = "no hang"
    NO_LOSS = "no acknowledged episode lost"
    NO_MIX_UP = "no reply in the wrong stream"
    FLAT_MEMORY = "flat memory"
    AS_DOCUMENTED = "every answer as documented"
    COVERAGE = "every kind of event happened"


class Event(StrEnum):
    """Each is counted once the server has been seen to handle it."""

    CHAT_STREAM = "chat stream"
    COMPLETION_STREAM = "completion stream"
    RESPONSE_STREAM = "response stream"
    DISCONNECT = "disconnect"
    WRITE = "acknowledged write"
    RECALL = "recall"
    SPIN = "spinning guest"
    TRAP = "trapping guest"
    HOARD = "hoarding guest"
    SAVED_GUEST = "guest reloaded from its file"
    UPLOADED_GUEST = "guest reloaded over HTTP"
    BROKEN_GUEST = "broken guest file"
    CONFIG = "config reload"
    FULL_DISK = "full disk"
    REFUSED_WRITE = "write refused on a full disk"
    KILL = "kill -9"
    KILL_WHEN_FULL = "kill -9 on a full disk"
    CUT = "request cut by a kill"
    AUDIT = "audit of every episode"


class Violation(Exception):
    def __init__(self, invariant: Invariant, detail: str) -> None:
        super().__init__(f"{invariant}: {detail}")
        self.invariant, self.detail = invariant, detail


class Tally:
    """Shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[Event] = Counter()
        self.violations: list[Violation] = []

    def count(self, event: Event) -> None:
        with self._lock:
            self._counts[event] += 1

    def counts(self) -> dict[Event, int]:
        with self._lock:
            return {event: self._counts[event] for event in Event}

    def violate(self, violation: Violation) -> None:
        """Keeps the first violation of each invariant, since every client meets the same crash."""
        with self._lock:
            if all(known.invariant != violation.invariant for known in self.violations):
                self.violations.append(violation)

    def check_coverage(self) -> None:
        if missing := [event for event, count in self.counts().items() if not count]:
            raise Violation(Invariant.COVERAGE, f"there was no {', no '.join(missing)}")
