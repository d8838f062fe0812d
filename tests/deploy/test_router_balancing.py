"""Requests that any replica can serve."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from routing import ADMIN_KEY, COMPLETIONS, NAMES, SHORT, one_session_each, replica, route, served_by

from support import ROOT
from support.server import eventually, read_events

# More than any test waits for.
ENDLESS = {"prompt": "Once", "max_tokens": 1_000_000, "ignore_eos": True}
STREAM = ENDLESS | {"stream": True}


def running(replicas) -> int:
    return sum(each.get("/health")["engine"]["running"] for each in replicas)


def test_requests_are_shared_between_the_replicas(router, replicas):
    def generated():
        return [each.get("/health")["engine"]["generated_tokens"] for each in replicas]

    before = generated()
    assert {served_by(router.post(COMPLETIONS, json=SHORT | {"seed": seed})) for seed in range(20)} == set(NAMES)
    eventually(lambda: all(now > then for now, then in zip(generated(), before, strict=True)), "both to count tokens")


def test_a_conversation_stays_where_its_prefix_is_cached(router):
    used = set()
    for number in range(8):
        messages, found = [{"role": "user", "content": f"Plot {number}. " + "Moss grows. " * 50}], set()
        for turn in range(3):
            reply = router.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
            found.add(served_by(reply))
            assert turn == 0 or reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}]
        assert len(found) == 1
        used |= found
    assert used == set(NAMES)


@pytest.mark.parametrize("header", ["Session-Id", "X-Claude-Code-Session-Id"])
def test_a_sessions_header_goes_over_its_body(router, header):
    replies = [router.post(COMPLETIONS, json=SHORT | {"seed": seed}, headers={header: "one"}) for seed in range(12)]
    assert len({served_by(reply) for reply in replies}) == 1


def test_a_busy_replica_passes_requests_on(router, replicas):
    with ExitStack() as stack:
        streams = [stack.enter_context(router.stream("POST", COMPLETIONS, json=STREAM)) for _ in range(8)]
        assert {served_by(stream) for stream in streams} == set(NAMES)
    eventually(lambda: running(replicas) == 0, "the streams to be cancelled")


def test_a_body_far_larger_than_the_routers_buffer_passes(router):
    assert served_by(router.post(COMPLETIONS, json=SHORT | {"user": "x" * (3 << 20)}))


def test_a_stream_arrives_while_it_runs_and_closing_it_cancels_it(router, replicas):
    with router.stream("POST", COMPLETIONS, json=STREAM) as response:
        events = read_events(response)
        assert next(events)["choices"][0]["finish_reason"] is None
        eventually(lambda: running(replicas) == 1, "the stream to be running")
    eventually(lambda: running(replicas) == 0, "the stream to be cancelled")


def test_a_client_that_leaves_before_its_reply_cancels_it(router, replicas):
    request = router.build_request("POST", COMPLETIONS, json=ENDLESS)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", router.base_url.port)) as connection:
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        eventually(lambda: running(replicas) == 1, "the request to be running")
    eventually(lambda: running(replicas) == 0, "the request to be cancelled")


def test_draining_a_replica_loses_no_request(tiny_llama, replicas):
    stop, answers = threading.Event(), []

    def keep_asking():
        while not stop.is_set():
            answers.append(router.post(COMPLETIONS, json=SHORT | {"seed": len(answers)}))

    with replica(tiny_llama) as leaving, route([leaving, replicas[1]]) as router, ThreadPoolExecutor(4) as pool:
        long = STREAM | {"max_tokens": 500}
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            eventually(lambda: {served_by(answer) for answer in answers[:]} == set(NAMES), "both to answer")
            # A busy replica passes a request on, so the stream goes to this one directly.
            with leaving.http.stream("POST", COMPLETIONS, json=long) as stream:
                leaving.process.terminate()
                *_, last, done = read_events(stream)
            assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
            assert leaving.process.wait() == 0
            so_far = len(answers)
            eventually(lambda: len(answers) > so_far + 20, "more answers")
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert [served_by(answer) for answer in answers][-10:] == ["replica-2"] * 10


@pytest.mark.parametrize("how", ["file", "upload"])
def test_a_guest_update_reaches_both_replicas(router, replicas, how):
    def versions() -> dict:
        """The controller that each replica runs under this name."""
        found = {}
        for name, headers in sessions.items():
            reply = router.post(COMPLETIONS, json=SHORT | {"extra": {"controller": how}}, headers=headers)
            guests = reply.json().get("extra", {}).get("guests", [])
            found[name] = [guest["sha256"] for guest in guests if guest["name"] == how]
        return found

    sessions = one_session_each(router)
    for source in ["default", "loop-breaker"]:
        content = (ROOT / "guests" / "built" / "controller" / f"{source}.wasm").read_bytes()
        if how == "file":
            (replicas[0].guests_dir / f"{how}.wasm").write_bytes(content)
        else:
            admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
            router.put(f"/v1/guests/{how}", content=content, headers=admin).raise_for_status()
        wanted = dict.fromkeys(NAMES, [hashlib.sha256(content).hexdigest()])
        eventually(lambda wanted=wanted: versions() == wanted, f"both replicas to run {source}")
