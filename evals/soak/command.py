"""Mixes streams, disconnects, reloads, faulty guests, memory writes, a full disk and kill -9 on a server of its own."""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from local_server import BINARY

from . import disk
from .client import Json
from .footprint import Footprint
from .run import Soak
from .tally import Tally, Violation

PROGRESS_SECONDS = 10


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="python evals/soak", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags, such as --set, go to `ws-host serve`. A violated invariant gives exit status 1."
    parser.add_argument("--binary", default=BINARY, help="default: $WS_HOST_BIN, or ws-host")
    parser.add_argument("--model", help="default: the server's")
    parser.add_argument("--seconds", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--max-growth-mib", type=float, default=16, help="after the warm-up; default: %(default)s")
    parser.add_argument("--disk", choices=["tmpfs", "rlimit"], help="how it fills; default: tmpfs, if that is allowed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    args, flags = parser.parse_known_args()
    if sys.platform != "linux":
        parser.error("the soak runs only on Linux")
    if args.seconds < 1:
        parser.error("--seconds: expected at least 1")
    if not shutil.which(args.binary):
        parser.error(f"--binary: cannot run {args.binary}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: {args.json.parent} is not a folder")
    if disk.IN_NAMESPACE in os.environ:
        args.disk = "tmpfs"
    elif args.disk != "rlimit" and disk.can_mount():
        disk.restart_in_namespace()
    elif args.disk == "tmpfs":
        parser.error("--disk: cannot mount a tmpfs in a user namespace here; use rlimit")
    else:
        args.disk = "rlimit"
    return args, flags + (["--model", args.model] if args.model else [])


def progress(soak: Soak, tally: Tally, seconds: int) -> Callable[[], None]:
    """A function that prints a line when one is due."""
    began, due = time.monotonic(), 0.0

    def show() -> None:
        nonlocal due
        if (elapsed := time.monotonic() - began) >= due:
            due += PROGRESS_SECONDS
            events, resident = sum(tally.counts().values()), soak.process.resident_mib()
            state = f"{resident:.0f} MiB resident" if resident else "restarting"
            print(f"{elapsed:4.0f} of {seconds} s: {events} events, {state}", file=sys.stderr)

    return show


def measure(args: argparse.Namespace, flags: list[str]) -> Json:
    tally, footprint, lived, began = Tally(), None, 0, time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="ws-host-soak-") as folder,
        disk.prepared(args.disk, Path(folder) / "data", size_mib=64 + args.seconds // 4) as store,
    ):
        try:
            soak = Soak(args.binary, flags, Path(folder), store, args.seed, tally)
            soak.run(args.seconds, progress(soak, tally, args.seconds))
            # A run that was cut short says nothing of these.
            if not tally.violations:
                footprint, lived = Footprint.of(soak.samples), round(soak.process.age())
                footprint.check(args.max_growth_mib)
                tally.check_coverage()
        except Violation as violation:
            tally.violate(violation)
    return {
        "seed": args.seed,
        "seconds": round(time.monotonic() - began),
        "disk": args.disk,
        "events": tally.counts(),
        "memory": footprint and asdict(footprint) | {"bound_mib": args.max_growth_mib, "seconds": lived},
        "violations": [{"invariant": found.invariant, "detail": found.detail} for found in tally.violations],
    }


def summarise(results: Json) -> None:
    print("Seed {seed}, {seconds} s, full disk by {disk}".format_map(results))
    for event, count in results["events"].items():
        print(f"{count:7}  {event}")
    if memory := results["memory"]:
        print("Resident MiB in each sixth of the last server's {seconds} s: {medians_mib}".format_map(memory))
        print("Growth after the warm-up: {growth_mib} MiB, of {bound_mib:g} allowed".format_map(memory))
    for violation in results["violations"]:
        print('VIOLATED "{invariant}": {detail}'.format_map(violation))
    if not results["violations"]:
        print("Every invariant held.")


def main() -> int:
    args, flags = parse()
    # So that a supervisor's timeout leaves no server behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = measure(args, flags)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    summarise(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    return 1 if results["violations"] else 0
