"""One server process, from its start to its end."""

import re
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from local_server import spawn, url_when_loaded

from .client import PATIENCE_SECONDS, Client
from .tally import Invariant, Violation

# A first start may have to fetch the model.
START_SECONDS = 600
LOG_LINES = 5


class Process:
    """Starts on construction, which returns once the model has loaded."""

    def __init__(self, binary: str, flags: list[str]) -> None:
        admin_key = secrets.token_hex(16)
        # The log goes through a pipe, which a limit on the size of files leaves alone.
        self._child = spawn(binary, flags, admin_key=admin_key, stderr=subprocess.PIPE)
        self.pid = self._child.pid
        self.killed = False
        self._began = time.monotonic()
        self._panic = ""
        self._log: deque[str] = deque(maxlen=LOG_LINES)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self.client = Client(self._await_url(), admin_key)

    def age(self) -> float:
        return time.monotonic() - self._began

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def kill(self) -> None:
        self.killed = True
        self._child.kill()
        self._child.wait()

    def stop(self) -> None:
        """Ends it as a supervisor would, and expects a clean exit."""
        self._child.terminate()
        try:
            if self._child.wait(PATIENCE_SECONDS) != 0:
                raise self._death()
        except subprocess.TimeoutExpired as error:
            raise Violation(Invariant.NO_HANG, "the server did not exit on SIGTERM") from error

    def check_alive(self, within: float = 0) -> None:
        """Fails if any thread has panicked, or if it ends unbidden within that many seconds."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(within)
            if not self.killed:
                raise self._death()
        if self._panic:
            raise Violation(Invariant.NO_CRASH, self._panic)

    def resident_mib(self) -> float | None:
        """None once it has ended."""
        with suppress(OSError):
            if found := re.search(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text()):
                return int(found[1]) / 1024
        return None

    def _await_url(self) -> str:
        watchdog = threading.Timer(START_SECONDS, self.kill)
        watchdog.start()
        try:
            return url_when_loaded(self._child)
        except SystemExit as error:
            self.check_alive(within=5)
            self.kill()
            raise Violation(Invariant.NO_HANG, "the server did not become ready") from error
        except BaseException:
            self.kill()
            raise
        finally:
            watchdog.cancel()

    def _read_log(self) -> None:
        for line in self._child.stderr or ():
            self._log.append(line.rstrip())
            if "panicked at" in line:
                self._panic = line.rstrip()

    def _death(self) -> Violation:
        self._reader.join(5)
        status = self._child.returncode
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return Violation(Invariant.NO_CRASH, "\n    ".join([f"the server {how}", *self._log]))
