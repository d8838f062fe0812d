"""Full queues, timeouts, clients that leave or stall, and stopping."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from exchanges import CHAT, COMPLETIONS, finish_reasons, greeting, joined, refusal, user

from support.server import PATIENCE_SECONDS, eventually, read_events

# More than any test waits for. The tiny gpt-oss has a context of 131,072 tokens.
ENDLESS = {"prompt": "Once", "max_tokens": 130_000, "ignore_eos": True}
ONE_AT_A_TIME = {"server.max_concurrency": 1, "server.max_queue": 1}


def load(server) -> dict:
    return server.get("/health")["engine"]


def wait_for(server, **expected):
    eventually(lambda: expected.items() <= load(server).items(), f"the engine to report {expected}")


def connect(server, sent: bytes) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
    connection.sendall(sent)
    return connection


def unread(server, **fields) -> socket.socket:
    """A connection that has sent a completion request, and reads nothing."""
    body = json.dumps(fields).encode()
    return connect(
        server, f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


def test_closing_a_stream_frees_its_slot_and_leaves_the_others_alone(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, {"model.precision": "f32"})
    other = {"prompt": "Moss", "max_tokens": 300, "ignore_eos": True}
    expected = server.complete(**other)["choices"][0]["text"]
    with ThreadPoolExecutor(1) as pool, server.open_stream(COMPLETIONS, **ENDLESS) as fable:
        events = read_events(fable)
        assert len(list(islice(events, 2))) == 2
        beside = pool.submit(server.stream, COMPLETIONS, **other)
        eventually(lambda: load(server)["running"] == 2 or beside.done(), "the second stream to start")
    assert joined(beside.result(), "text") == expected
    wait_for(server, running=0, queued=0, pages_used=0)
    assert server.complete(**other)["choices"][0]["text"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_in_the_queue_or_the_batch(serve, tiny_gpt_oss, stream):
    server = serve(tiny_gpt_oss, ONE_AT_A_TIME)
    with unread(server, **ENDLESS, stream=stream):
        wait_for(server, running=1)
        with unread(server, **ENDLESS, stream=stream):
            wait_for(server, running=1, queued=1)
        wait_for(server, running=1, queued=0)
    wait_for(server, running=0, pages_used=0)
    assert server.complete("Moss", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_client_that_leaves_during_prefill_ends_it(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, ONE_AT_A_TIME | {"server.max_step_tokens": 8})
    with unread(server, prompt=[5] * 100_000, max_tokens=1):
        wait_for(server, running=1)
    wait_for(server, running=0, pages_used=0)
    assert load(server)["generated_tokens"] == 0


def test_a_client_that_stops_reading_loses_its_slot(serve, tiny_qwen2):
    # It takes over ten thousand tokens, and a short window keeps each of them cheap.
    window = {"kv.overflow": "slide", "kv.window": 128, "kv.keep_first": 32}
    server = serve(tiny_qwen2, ONE_AT_A_TIME | window | {"model.threads": 1})
    # The largest chunks fill the socket's buffers soonest.
    bulky = {"logprobs": 20, "return_tokens_as_token_ids": True, "extra": {"hooks": False}}
    with unread(server, **ENDLESS, stream=True, **bulky):
        wait_for(server, running=1)
        wait_for(server, running=0, pages_used=0)
        assert 0 < load(server)["generated_tokens"] < ENDLESS["max_tokens"]


def test_a_full_queue_says_when_to_retry(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, ONE_AT_A_TIME)
    with unread(server, **ENDLESS), unread(server, **ENDLESS):
        wait_for(server, running=1, queued=1)
        for stream in [False, True]:
            response = server.post(CHAT, **greeting(CHAT), stream=stream)
            assert refusal(response, 429)["code"] == "overloaded" and int(response.headers["retry-after"]) > 0
    wait_for(server, running=0, queued=0)
    assert server.post(CHAT, **greeting(CHAT)).status_code == 200


def test_a_request_that_outlasts_its_timeout_fails_and_frees_its_slot(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, {"server.request_timeout_s": 0.3})
    assert refusal(server.post(COMPLETIONS, **ENDLESS), 504)["code"] == "timeout"
    *_, last = (event for event in server.stream(COMPLETIONS, **ENDLESS) if event != "[DONE]")
    assert last["error"]["code"] == "timeout"
    wait_for(server, running=0, queued=0, pages_used=0)


def test_a_request_that_never_finishes_arriving_is_dropped(serve, tiny_llama):
    server = serve(tiny_llama, {"server.header_timeout_s": 1, "server.body_timeout_s": 0.2})
    start = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
    with connect(server, start) as headless, connect(server, start + b"Content-Length: 99\r\n\r\n{") as bodiless:
        assert bodiless.recv(4096).startswith(b"HTTP/1.1 408")
        assert headless.recv(4096) == b""


def test_sigterm_lets_running_and_queued_requests_finish(serve, smollm2):
    server = serve(smollm2, ONE_AT_A_TIME | {"server.drain_timeout_s": PATIENCE_SECONDS})
    request = {"messages": [user("Write a long fable.")], "ignore_eos": True}
    with (
        server.open_stream(CHAT, **request, max_tokens=60) as running,
        server.open_stream(CHAT, **request, max_tokens=2) as queued,
    ):
        server.process.terminate()
        assert [finish_reasons(list(read_events(stream))) for stream in [running, queued]] == [["length"]] * 2
    assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_drain_gives_up_at_its_timeout(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, {"server.drain_timeout_s": 0.2})
    with unread(server, **ENDLESS):
        wait_for(server, running=1)
        assert server.stop() == 0
