"""A real PostgreSQL with pgvector, on a loopback port of its own."""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from .paths import TOOLS, required
from .server import PATIENCE_SECONDS, eventually

# PostgreSQL refuses to run as root. The capability lets `nobody` reach TOOLS, which is in root's closed home.
AS_NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--securebits=+no_setuid_fixup"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
]
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    # In the data folder, so that a killed server leaves nothing in /dev/shm.
    "dynamic_shared_memory_type": "mmap",
}


def sql(url: str, statement: str) -> list[list[str]]:
    """The rows that a statement gives, as text. It must succeed."""
    done = _psql(url, statement)
    assert done.returncode == 0, done.stderr
    return [row.split("\x1f") for row in done.stdout.split("\0")[:-1]]


class Postgres:
    """Starts on construction. Use it in a `with`, or call `close`. `settings` are those of postgresql.conf."""

    def __init__(self, settings: dict | None = None):
        self._folder = Path(tempfile.mkdtemp(prefix="ws-host-postgres-"))
        self._password = secrets.token_hex(16)
        self._numbers = itertools.count(1)
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._settings = SETTINGS | (settings or {}) | {"port": self.port}
        try:
            (self._folder / "password").write_text(self._password)
            flags = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]
            assert self._spawn("initdb", *flags, "--no-locale", "--no-sync").wait() == 0, self.logs()
            self.start()
        except BaseException:
            self.close()
            raise

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        """Starts on the same port and data as before, and returns once any recovery is over."""
        assert not self._running(), "it is already running"
        self.process = self._spawn("postgres", *(f"--{name}={value}" for name, value in self._settings.items()))
        eventually(self._ready, "PostgreSQL to accept connections")

    def kill(self):
        """Sends SIGKILL to each of its processes, and returns once all are gone."""
        # Its children leave its process group, so they have to be listed, while it cannot fork more.
        postmaster = psutil.Process(self.process.pid)
        postmaster.suspend()
        eventually(lambda: postmaster.status() == psutil.STATUS_STOPPED, "PostgreSQL to pause")
        children = postmaster.children(recursive=True)
        for process in [*children, postmaster]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        eventually(lambda: not any(map(_alive, children)), "PostgreSQL's processes to end")

    def stop(self):
        """Shuts down cleanly, without waiting for clients to leave."""
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.kill()

    def logs(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def close(self):
        if self._running():
            self.stop()
        shutil.rmtree(self._folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _spawn(self, program: str, *args: str) -> subprocess.Popen:
        command = [*(AS_NOBODY if os.geteuid() == 0 else []), _program(program), "-D", "data", *args]
        with open(self._folder / "log", "a") as log:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._folder, env=_environment()
            )

    def _running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def _ready(self) -> bool:
        assert self._running(), f"PostgreSQL exited with {self.process.returncode}:\n{self.logs()}"
        return _psql(self.url(), "SELECT 1").returncode == 0


def _program(name: str) -> Path:
    return required(TOOLS / "postgres" / "bin" / name)


def _environment() -> dict[str, str]:
    """Without the developer's own settings for PostgreSQL."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


def _psql(url: str, statement: str) -> subprocess.CompletedProcess:
    layout = ["--quiet", "--tuples-only", "--no-align", "--field-separator=\x1f", "--record-separator-zero"]
    command = [_program("psql"), "--no-psqlrc", "--no-password", *layout, "--command", statement, url]
    return subprocess.run(command, env=_environment(), capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def _alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie where the first process reaps none, as in many containers."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
