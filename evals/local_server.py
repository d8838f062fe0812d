"""Starts a ws-host on loopback for an evaluation, and talks to it."""

import json
import os
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BINARY = os.environ.get("WS_HOST_BIN", "ws-host")
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ws-host-dev"

# The server is on loopback, so no proxy applies.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    """GETs, or POSTs a JSON body, and returns the JSON reply."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with HTTP.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=900) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        if url.endswith("/health"):
            return json.load(error)
        raise SystemExit(f"{url}: {error.code}: {error.read().decode()}") from error
    except OSError as error:
        raise SystemExit(f"the server stopped answering: {error}") from error


def spawn(
    binary: str, flags: list[str], *, admin_key: str | None = None, stderr: int | None = None
) -> subprocess.Popen[str]:
    """Starts a server on a free loopback port."""
    command = [binary, "serve", *flags, "--host", "127.0.0.1", "--port", "0"]
    # The access log would print a line for each request.
    environment = os.environ | {"WS_HOST_LOG": "warn"}
    environment.pop("WS_HOST_API_KEY", None)
    if admin_key:
        environment["WS_HOST_ADMIN_KEY"] = admin_key
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment)


def url_when_loaded(process: subprocess.Popen[str]) -> str:
    """Waits for a spawned server to load its model."""
    line = process.stdout.readline() if process.stdout else ""
    if not line.startswith("listening on "):
        raise SystemExit("the server did not start")
    url = line.split()[-1]
    while call(f"{url}/health")["status"] == "loading":
        time.sleep(0.2)
    return url


@contextmanager
def serving(binary: str, flags: list[str]) -> Iterator[str]:
    """Runs a server on a free loopback port, and gives its URL once the model has loaded."""
    with spawn(binary, flags) as process:
        try:
            yield url_when_loaded(process)
        finally:
            process.terminate()
