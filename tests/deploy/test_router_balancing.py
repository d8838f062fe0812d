"""Requests that any replica can serve."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from routing import ADMIN_KEY, COMPLETIONS, NAMES, SHORT, naming, one_namespace_each, replica, route, served_by

from support import ROOT
from support.server import eventually, read_events

# More than any test waits for.
ENDLESS = {"prompt": "Once", "max_tokens": 1_000_000, "ignore_eos": True}


def running(replicas) -> int:
    return sum(each.get("/health")["engine"]["running"] for each in replicas)


def test_requests_are_shared_between_the_replicas(router, replicas):
    def generated():
        return [each.get("/health")["engine"]["generated_tokens"] for each in replicas]

    before = generated()
    assert {served_by(router.post(COMPLETIONS, json=SHORT)) for _ in range(10)} == set(NAMES)
    eventually(lambda: all(now > then for now, then in zip(generated(), before, strict=True)), "both to count tokens")


def test_a_stream_arrives_while_it_runs_and_closing_it_cancels_it(router, replicas):
    with router.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as response:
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
            answers.append(router.post(COMPLETIONS, json=SHORT))

    with replica(tiny_llama) as leaving, route([leaving, replicas[1]]) as router, ThreadPoolExecutor(4) as pool:
        long = ENDLESS | naming(one_namespace_each(router)["replica-1"]) | {"max_tokens": 500, "stream": True}
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            eventually(lambda: {served_by(answer) for answer in answers[:]} == set(NAMES), "both to answer")
            with router.stream("POST", COMPLETIONS, json=long) as stream:
                leaving.process.terminate()
                assert served_by(stream) == "replica-1"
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
        for name, namespace in namespaces.items():
            extra = naming(namespace)["extra"] | {"controller": how}
            guests = router.post(COMPLETIONS, json=SHORT | {"extra": extra}).json().get("extra", {}).get("guests", [])
            found[name] = [guest["sha256"] for guest in guests if guest["name"] == how]
        return found

    namespaces = one_namespace_each(router)
    for source in ["default", "loop-breaker"]:
        content = (ROOT / "guests" / "built" / "controller" / f"{source}.wasm").read_bytes()
        if how == "file":
            (replicas[0].guests_dir / f"{how}.wasm").write_bytes(content)
        else:
            admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
            router.put(f"/v1/guests/{how}", content=content, headers=admin).raise_for_status()
        wanted = dict.fromkeys(NAMES, [hashlib.sha256(content).hexdigest()])
        eventually(lambda wanted=wanted: versions() == wanted, f"both replicas to run {source}")
