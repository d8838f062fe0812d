"""A server under a cap on memory, and the means to strain it."""

import json
import socket

from support import Server
from support.server import PATIENCE_SECONDS, eventually

CAP_MIB = 1536


def capped(model, settings: dict | None = None, **options) -> Server:
    """Threads' stacks and buffers count against the cap, so their number must not follow the machine's cores."""
    env = dict.fromkeys(["OPENBLAS_NUM_THREADS", "TOKIO_WORKER_THREADS", "RAYON_NUM_THREADS"], "2")
    return Server(model, {"model.threads": 1} | (settings or {}), env=env, memory_mib=CAP_MIB, **options)


def assert_serves(server):
    assert server.complete("Moss", max_tokens=1)["usage"]["completion_tokens"] == 1


def load(server) -> dict:
    return server.get("/health")["engine"]


def wait_for(server, **expected):
    eventually(lambda: expected.items() <= load(server).items(), f"the engine to report {expected}")


def unread(server, path: str, **fields) -> socket.socket:
    """A connection that has sent a request, reads nothing, and has little room for a reply."""
    connection = socket.socket()
    connection.settimeout(PATIENCE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    body = json.dumps(fields).encode()
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    return connection
