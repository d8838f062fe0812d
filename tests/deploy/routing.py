"""A real HAProxy with the shipped config, in the foreground on a loopback port of its own."""

import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from support import ROOT, TOOLS, Server
from support.paths import required
from support.server import PATIENCE_SECONDS, environment

CONFIG = ROOT / "deploy" / "haproxy.cfg"
NAMES = ["replica-1", "replica-2"]
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Moss", "max_tokens": 1}
API_KEY, ADMIN_KEY = "api-key-for-tests", "admin-key-for-tests"


def haproxy() -> Path:
    unpacked = TOOLS / "haproxy" / "haproxy"
    return unpacked if unpacked.exists() else required(Path(shutil.which("haproxy") or unpacked))


def replica(model: Path, memory_url: str | None = None) -> Server:
    settings = {"server.api_keys": [API_KEY], "server.admin_key": ADMIN_KEY, "model.threads": 1}
    settings |= {"memory.url": memory_url}
    return Server(model, settings | {"server.drain_timeout_s": PATIENCE_SECONDS}, api_key=API_KEY)


@contextmanager
def route(replicas: list[Server]) -> Iterator[httpx.Client]:
    """Gives a client of the router. HAProxy inherits a socket that already listens, so there is nothing to wait for."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        env = {f"WS_REPLICA_{number}": f"127.0.0.1:{each.port}" for number, each in enumerate(replicas, 1)}
        env["WS_LISTEN"] = f"fd@{listener.fileno()}"
        command = [haproxy(), "-db", "-f", CONFIG]
        process = subprocess.Popen(command, env=environment(env), pass_fds=[listener.fileno()])
    headers = {"Authorization": f"Bearer {API_KEY}"}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False) as client:
            yield client
    finally:
        process.terminate()
        process.wait()


def served_by(response: httpx.Response) -> str:
    assert response.status_code == 200, response.read()
    return response.headers["x-replica"]


def one_session_each(router: httpx.Client) -> dict[str, dict[str, str]]:
    """For each replica's name, headers that lead to it."""
    sessions = [{"Session-Id": f"session-{number}"} for number in range(32)]
    return {served_by(router.get("/health", headers=headers)): headers for headers in sessions}
