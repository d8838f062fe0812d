"""An answer that comes before the request's body has been read reaches the client, and costs it no later request."""

import json
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from exchanges import COMPLETIONS, greeting

from support import Server
from support.server import PATIENCE_SECONDS

KEY = {"Authorization": "Bearer test-key"}
LIMIT = 20_000
EARLY = {
    "no key": ("POST", COMPLETIONS, {}, 401),
    "no admin key": ("PUT", "/v1/guests/new", KEY, 403),
    "a foreign origin": ("POST", COMPLETIONS, KEY | {"Origin": "https://stranger.example"}, 403),
    "no route": ("POST", "/v1/tides", KEY, 404),
    "no method": ("POST", "/v1/models", KEY, 405),
    "too large": ("POST", COMPLETIONS, KEY, 413),
    "a route that takes no body": ("GET", "/v1/models", KEY, 200),
}
early = pytest.mark.parametrize(("method", "path", "headers", "status"), EARLY.values(), ids=EARLY)


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Server(tiny_llama, {"server.api_keys": ["test-key"], "server.max_body_bytes": LIMIT}) as server:
        yield server


@pytest.fixture
def client(server):
    """It keeps its connection unless a response says otherwise, and never checks one before using it again."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)) as client:
        yield client


def answer(client):
    with client.getresponse() as response:
        json.load(response)
        return response


@early
def test_the_next_request_is_answered(client, method, path, headers, status):
    client.request(method, path, headers=headers | {"Content-Length": LIMIT + 1})
    response = answer(client)
    assert (response.status, response.getheader("Connection")) == (status, "close")
    client.request("GET", "/health")
    assert answer(client).status == 200


@early
def test_a_client_that_reads_only_after_sending_gets_the_answer(client, method, path, headers, status):
    client.connect()
    # With a small buffer, the client cannot finish sending unless the server reads.
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    client.request(method, path, bytes(8 << 20), headers)
    assert answer(client).status == status


def test_a_client_that_asks_first_is_not_told_to_send_a_refused_body(client):
    client.request("POST", COMPLETIONS, headers={"Content-Length": 10, "Expect": "100-continue"})
    with client.sock.makefile("rb") as received:
        everything = received.read()
    assert everything.startswith(b"HTTP/1.1 401") and b"100 Continue" not in everything


def test_an_http_1_0_client_is_not_also_told_to_keep_the_connection(client):
    client.connect()
    client.send(f"POST {COMPLETIONS} HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 10\r\n\r\n".encode())
    with client.sock.makefile("rb") as received:
        everything = received.read()
    assert b"connection: close\r\n" in everything and b"keep-alive" not in everything


def test_a_connection_is_kept_after_requests_with_no_body_or_one_that_was_read(client):
    body = json.dumps(greeting(COMPLETIONS)).encode()
    client.connect()
    first = client.sock
    for sent, headers, status in [(body, KEY, 200), (iter([body]), KEY, 200), (b"[", KEY, 400), (b"", {}, 401)]:
        client.request("POST", COMPLETIONS, sent, headers)
        assert answer(client).status == status
        assert client.sock is first
