"""`python -m ws_train distill|adapter JOB.json`, alone or under torchrun."""

import argparse
import os
import threading
from pathlib import Path

from .events import Refusal, emit


def _exit_with_stdin() -> None:
    """A killed ws-host can stop nothing, but its end of the pipe closes."""
    while os.read(0, 4096):
        pass
    os._exit(1)


def run(command: str, path: Path) -> None:
    """Does a job."""
    # Imported late, so that the process ends with ws-host even while PyTorch loads.
    import torch

    from . import job
    from .adapter import session as adapter
    from .adapter.job import Job as AdapterJob
    from .distill import session as distill
    from .distill.job import Job as DistillJob
    from .world import World

    given = job.read(path, DistillJob) if command == "distill" else job.read(path, AdapterJob)
    world = World(given.hardware)
    try:
        if isinstance(given, DistillJob):
            distill.run(given, world)
        else:
            adapter.run(given, world)
    except torch.OutOfMemoryError as cause:
        advice = "use a smaller batch, or a lower --memory-mib so that the trainer plans for less"
        raise Refusal(f"the device ran out of memory; {advice}. PyTorch says: {cause}") from cause
    world.close()


def main() -> None:
    """Reads the command line, and reports a refusal as an event."""
    parser = argparse.ArgumentParser(prog="ws_train", description=__doc__)
    parser.add_argument("command", choices=["distill", "adapter"])
    parser.add_argument("job", type=Path)
    parser.add_argument("--exit-with-stdin", action="store_true", help="stop when standard input closes")
    args = parser.parse_args()
    if args.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    try:
        run(args.command, args.job)
    except Refusal as refusal:
        emit("error", text=str(refusal))
        os._exit(1)
    # Everything is on disk. In a normal shutdown, a thread of a process group that FSDP2 holds can abort the process.
    os._exit(0)


if __name__ == "__main__":
    main()
