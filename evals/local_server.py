"""Starts a ws-host on loopback for an evaluation, and talks to it."""

import json
import os
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

BINARY = os.environ.get("WS_HOST_BIN", "ws-host")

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


@contextmanager
def serving(binary: str, flags: list[str]) -> Iterator[str]:
    """Runs a server on a free loopback port, and gives its URL once the model has loaded."""
    command = [binary, "serve", *flags, "--host", "127.0.0.1", "--port", "0"]
    # The access log would print a line for each request.
    environment = os.environ | {"WS_HOST_API_KEY": "", "WS_HOST_LOG": "warn"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            if not line.startswith("listening on "):
                raise SystemExit("the server did not start")
            url = line.split()[-1]
            while call(f"{url}/health")["status"] == "loading":
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()
