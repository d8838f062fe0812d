"""Measures how long a saved guest takes to go live on a server that this script starts."""

import argparse
import hashlib
import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

GUEST = Path(__file__).parent.parent / "guests/built/controller/phrase-ban.wasm"
POLL_SECONDS = 0.005


def variant(module: bytes, number: int) -> bytes:
    """The module with a custom section of its own, so that the server has to compile it anew."""
    name = b"variant-%d" % number
    return module + bytes([0, len(name) + 1, len(name)]) + name


def get(connection: http.client.HTTPConnection, path: str) -> tuple[int, str]:
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def wait_until(condition: Callable[[], bool], patience: float, what: str) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(POLL_SECONDS)


def time_save(connection: http.client.HTTPConnection, path: Path, content: bytes) -> float:
    """Milliseconds from the start of the write until /v1/guests gives this version as the one that requests get."""
    digest, began = hashlib.sha256(content).hexdigest(), time.perf_counter()
    path.write_bytes(content)
    wait_until(lambda: digest in get(connection, "/v1/guests")[1], 60, "the guest; try `ws-host guest check` on it")
    return 1000 * (time.perf_counter() - began)


def measure(command: list[str], module: bytes, saves: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        guests = Path(folder) / "guests"
        guests.mkdir()
        flags = ["--host", "127.0.0.1", "--port", "0", "--guests", str(guests), "--data", folder]
        # The access log would print a line for each poll.
        env = os.environ | {"WS_HOST_API_KEY": "", "WS_HOST_LOG": "warn"}
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True, env=env) as server:
            try:
                assert server.stdout is not None
                announcement = server.stdout.readline()
                if not announcement:
                    raise SystemExit("the server did not start")
                connection = http.client.HTTPConnection(urlsplit(announcement.split()[-1]).netloc, timeout=60)
                wait_until(lambda: get(connection, "/health")[0] == 200, 900, "the model to load")
                return [time_save(connection, guests / "saved.wasm", variant(module, save)) for save in range(saves)]
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags, such as --model, go to `ws-host serve`."
    parser.add_argument("--binary", default=os.environ.get("WS_HOST_BIN", "ws-host"))
    parser.add_argument("--guest", type=Path, default=GUEST, help="the file to save variants of")
    parser.add_argument("--saves", type=int, default=20)
    args, serve_flags = parser.parse_known_args()
    if args.saves < 1:
        parser.error("--saves: expected at least 1")

    module = args.guest.read_bytes()
    times = measure([args.binary, "serve", *serve_flags], module, args.saves)
    figures = {"median_ms": round(statistics.median(times)), "worst_ms": round(max(times))}
    print(json.dumps({"guest": args.guest.name, "kib": len(module) // 1024, "saves": args.saves} | figures))


if __name__ == "__main__":
    main()
