"""The run: clients on their own threads, and one more that disturbs the server under them."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random

from . import streams
from .client import Dropped, Refused
from .disk import Disk
from .faults import FAULTS
from .ledger import Fact, Ledger
from .process import Process
from .reloads import Reloads
from .tally import Event, Invariant, Tally, Violation
from .traffic import MIX, Traffic, shuffled_rounds

CLIENTS = 4
# The share of the run in which servers are killed. One process then lives through the rest.
KILL_SHARE = 0.25
SAMPLE_SECONDS = 0.25
# SQLite reuses the space in its log, so a full disk takes some writes before it refuses one.
MOST_WRITES_WHEN_FULL = 1000

SETTINGS = [
    "kv.pool_mib=16",
    "guests.limits.memory_mib=16",
    # Fuel stops the spinning guest. On a busy machine, the clock could stop a sound one.
    "guests.limits.step_timeout_ms=60000",
    # Folding would rewrite the episodes that the audit looks for.
    "memory.capacity=10000000",
]


class Soak:
    """Starts a server on construction. `flags` go to `ws-host serve`, and win over the soak's own."""

    def __init__(self, binary: str, flags: list[str], folder: Path, disk: Disk, seed: int, tally: Tally) -> None:
        guests, config = folder / "guests", folder / "config.json"
        guests.mkdir()
        for fault in FAULTS.values():
            fault.install(guests)
        reloads = Reloads(guests, config)
        self._disturbances: dict[Event, Callable[[Process, Random], None]] = {
            Event.SAVED_GUEST: reloads.save_guest,
            Event.UPLOADED_GUEST: reloads.upload_guest,
            Event.BROKEN_GUEST: reloads.break_guest,
            Event.CONFIG: reloads.change_config,
            Event.FULL_DISK: self._fill_disk,
        }
        self._tally, self._disk, self._seed, self._ledger = tally, disk, seed, Ledger()
        self._traffic = Traffic(tally, self._ledger, disk)
        self._over, self._settled = threading.Event(), threading.Event()
        # Of the last process, in MiB.
        self.samples: list[float] = []

        own = ["--guests", str(guests), "--config", str(config), "--data", str(disk.folder)]
        own += [part for setting in SETTINGS for part in ("--set", setting)]
        self._start = partial(Process, binary, own + flags)
        self.process = self._start()

    def run(self, seconds: float, on_sample: Callable[[], None]) -> None:
        """Goes on for that long, or until an invariant is violated."""
        pool = ThreadPoolExecutor(CLIENTS + 1)
        try:
            threads = [pool.submit(self._client, Random(f"{self._seed} {index}")) for index in range(CLIENTS)]
            threads.append(pool.submit(self._disturb, Random(self._seed), seconds))
            while wait(threads, SAMPLE_SECONDS).not_done:
                self._sample()
                on_sample()
                if any(thread.done() for thread in threads):
                    self._over.set()
            for thread in threads:
                thread.result()
            self._finish()
        finally:
            self._over.set()
            self.process.kill()
            pool.shutdown()
            # A restart may have been under way.
            self.process.kill()

    @contextmanager
    def _judging(self, process: Process) -> Iterator[None]:
        """Records what goes wrong in dealings with `process`, and then ends the run."""
        try:
            try:
                yield
            except Dropped as error:
                if not process.killed:
                    process.check_alive(within=5)
                    raise Violation(Invariant.AS_DOCUMENTED, f"a live server dropped a request: {error}") from error
                self._tally.count(Event.CUT)
            except Refused as error:
                raise Violation(Invariant.AS_DOCUMENTED, f"an unexpected error: {error}") from error
        except Violation as violation:
            self._tally.violate(violation)
            self._over.set()

    def _sample(self) -> None:
        settled, process = self._settled.is_set(), self.process
        with self._judging(process):
            process.check_alive()
        if settled and not self._over.is_set() and (resident := process.resident_mib()):
            self.samples.append(resident)

    def _client(self, random: Random) -> None:
        for event in shuffled_rounds(random, MIX):
            # A generator for each request, so that where one is cut short does not change the next.
            own = Random(random.getrandbits(64))
            if self._over.wait(own.uniform(0, 0.2)):
                return
            while (process := self.process).killed:
                if self._over.wait(0.05):
                    return
            with self._judging(process):
                self._traffic.act(event, process.client, own)

    def _disturb(self, random: Random, seconds: float) -> None:
        began = time.monotonic()
        kills = {Event.KILL: self._kill, Event.KILL_WHEN_FULL: self._kill_when_full}
        self._stretch(self._disturbances | kills, Random(random.getrandbits(64)), began + seconds * KILL_SHARE)
        self._settled.set()
        self._stretch(self._disturbances, random, max(began + seconds, time.monotonic() + seconds / 2))

    def _stretch(self, actions: dict[Event, Callable[[Process, Random], None]], random: Random, end: float) -> None:
        """Takes the actions in a shuffled order until `end`, and each at least once."""
        for done, event in enumerate(shuffled_rounds(random, list(actions))):
            own = Random(random.getrandbits(64))
            if self._over.wait(own.uniform(0.2, 1)) or (done >= len(actions) and time.monotonic() > end):
                return
            with self._judging(self.process):
                actions[event](self.process, own)
                self._tally.count(event)

    def _write_until_refused(self, process: Process, random: Random) -> Fact:
        for _ in range(MOST_WRITES_WHEN_FULL):
            fact = Fact.draw(random)
            if not self._traffic.write(process.client, fact, streamed=random.random() < 0.5):
                return fact
        self._audit()
        raise Violation(Invariant.COVERAGE, f"a full disk took {MOST_WRITES_WHEN_FULL} writes, and refused none")

    def _fill_disk(self, process: Process, random: Random) -> None:
        with self._disk.full(process.pid):
            refused = self._write_until_refused(process, random)
            self._over.wait(random.uniform(0.5, 1.5))
        self._traffic.write(process.client, refused)

    def _kill(self, process: Process, random: Random) -> None:
        """Kills the server in mid-stream, straight after an acknowledgement."""
        stream = streams.completion(random, {"name": "default"}, streams.ENDLESS)
        with self._judging(process), process.client.stream(stream.path, stream.body) as events:
            self._traffic.write(process.client, Fact.draw(random))
            process.check_alive()
            process.kill()
            stream.check(events)
        self._restart()

    def _kill_when_full(self, process: Process, random: Random) -> None:
        with self._disk.full(process.pid):
            self._write_until_refused(process, random)
            process.check_alive()
            process.kill()
        self._restart()

    def _restart(self) -> None:
        if self.process.killed and not self._over.is_set():
            self.process = self._start()
            with self._judging(self.process):
                self._audit()

    def _audit(self) -> None:
        self._ledger.audit(self.process.client)
        self._tally.count(Event.AUDIT)

    def _finish(self) -> None:
        if self._tally.violations:
            return
        with self._judging(self.process):
            streams.await_idle(self.process.client)
            self._audit()
            self.process.check_alive()
            self.process.stop()
