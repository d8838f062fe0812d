"""Measures how long a saved guest takes to go live on a server that this script starts."""

import argparse
import hashlib
import http.client
import json
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from local_server import BINARY, serving

GUEST = Path(__file__).parent.parent / "guests/built/controller/phrase-ban.wasm"
POLL_SECONDS = 0.005
PATIENCE_SECONDS = 60


def variant(module: bytes, number: int) -> bytes:
    """The module with a custom section of its own, so that the server has to compile it anew."""
    name = b"variant-%d" % number
    return module + bytes([0, len(name) + 1, len(name)]) + name


def list_guests(connection: http.client.HTTPConnection) -> str:
    connection.request("GET", "/v1/guests")
    return connection.getresponse().read().decode()


def time_save(connection: http.client.HTTPConnection, path: Path, content: bytes) -> float:
    """Milliseconds from the start of the write until /v1/guests gives this version as the one that requests get."""
    digest, began = hashlib.sha256(content).hexdigest(), time.perf_counter()
    path.write_bytes(content)
    while digest not in list_guests(connection):
        if time.perf_counter() - began > PATIENCE_SECONDS:
            raise SystemExit("gave up waiting for the guest; try `ws-host guest check` on it")
        time.sleep(POLL_SECONDS)
    return 1000 * (time.perf_counter() - began)


def measure(binary: str, flags: list[str], module: bytes, saves: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        guests = Path(folder) / "guests"
        guests.mkdir()
        with serving(binary, [*flags, "--guests", str(guests), "--data", folder]) as url:
            # One connection is kept, so that polling adds little to the time.
            connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)
            return [time_save(connection, guests / "saved.wasm", variant(module, save)) for save in range(saves)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags, such as --model, go to `ws-host serve`."
    parser.add_argument("--binary", default=BINARY)
    parser.add_argument("--guest", type=Path, default=GUEST, help="the file to save variants of")
    parser.add_argument("--saves", type=int, default=20)
    args, serve_flags = parser.parse_known_args()
    if args.saves < 1:
        parser.error("--saves: expected at least 1")

    module = args.guest.read_bytes()
    times = measure(args.binary, serve_flags, module, args.saves)
    figures = {"median_ms": round(statistics.median(times)), "worst_ms": round(max(times))}
    print(json.dumps({"guest": args.guest.name, "kib": len(module) // 1024, "saves": args.saves} | figures))


if __name__ == "__main__":
    main()
