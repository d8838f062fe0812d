"""Two ways to fill the memory store's disk. Neither needs root, or takes space on a real disk."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
IN_NAMESPACE = "WS_SOAK_IN_NAMESPACE"
MIB = 1 << 20


class Disk(ABC):
    """The folder of the store."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Odd from just before the disk fills until just after it has room again.
        self.changes = 0

    def was_full_since(self, changes: int) -> bool:
        return changes % 2 == 1 or self.changes != changes

    @contextmanager
    def full(self, pid: int) -> Iterator[None]:
        self.changes += 1
        try:
            self._fill(pid)
            yield
        finally:
            self._free(pid)
            self.changes += 1

    @abstractmethod
    def _fill(self, pid: int) -> None: ...

    @abstractmethod
    def _free(self, pid: int) -> None: ...


class Tmpfs(Disk):
    """A file system of its own, which one file fills. Writes that need new space get ENOSPC."""

    def _fill(self, pid: int) -> None:
        if not self.folder.is_mount():
            raise RuntimeError(f"{self.folder} is not a file system of its own")
        with open(self.folder / "ballast", "wb", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(MIB))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def _free(self, pid: int) -> None:
        (self.folder / "ballast").unlink(missing_ok=True)


class FileSizeLimit(Disk):
    """RLIMIT_FSIZE on the server. Writes past a file's first MiB get EFBIG, and raise SIGXFSZ."""

    def _fill(self, pid: int) -> None:
        self._limit(pid, MIB)

    def _free(self, pid: int) -> None:
        self._limit(pid, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    @staticmethod
    def _limit(pid: int, size: int) -> None:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def can_mount() -> bool:
    """Whether this user may mount a tmpfs in a namespace of their own."""
    with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
        probe = subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "soak", folder], capture_output=True)
        return probe.returncode == 0
    return False


def restart_in_namespace() -> NoReturn:
    """Runs this command again where its mounts are private, and vanish with it."""
    os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {IN_NAMESPACE: "1"})


@contextmanager
def prepared(kind: str, folder: Path, size_mib: int) -> Iterator[Disk]:
    folder.mkdir()
    if kind == "rlimit":
        yield FileSizeLimit(folder)
        return
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mib}m", "soak", folder], check=True)
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
