"""The soak's short form, and that each of its checks can fail."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest

from soak import streams
from soak.client import Client, Refused
from soak.disk import FileSizeLimit
from soak.faults import Fault
from soak.footprint import Footprint
from soak.ledger import Fact, Ledger, recall
from soak.process import Process
from soak.tally import Event, Invariant, Tally, Violation
from soak.traffic import STREAMS, Traffic
from support import ROOT, binary
from support.server import environment

DEFAULT = {"name": "default"}


def violates(invariant: Invariant, detail: str = ""):
    return pytest.raises(Violation, match=f"^{invariant}: .*{detail}")


def soak(model, folder, *flags) -> tuple[subprocess.CompletedProcess, dict]:
    command = [sys.executable, ROOT / "evals/soak", "--binary", binary(), "--model", model, "--device", "cpu"]
    command += ["--set", "model.threads=1", "--json", folder / "soak.json", *flags]
    process = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (folder / "soak.json").exists(), process.stderr
    return process, json.loads((folder / "soak.json").read_text())


@pytest.fixture
def client(tiny_server) -> Client:
    return Client(tiny_server.url)


@pytest.fixture
def process(tiny_llama, tmp_path):
    process = Process(str(binary()), ["--model", str(tiny_llama), "--device", "cpu", "--data", str(tmp_path)])
    yield process
    process.kill()


def test_the_short_form_holds_every_invariant(tiny_llama, tmp_path):
    # So brief a process is still warming up, and only a gross leak can show.
    process, results = soak(tiny_llama, tmp_path, "--seconds", "30", "--max-growth-mib", "48")
    assert (process.returncode, results["violations"]) == (0, []), process.stdout
    assert all(results["events"][event] for event in Event)


def test_a_violation_ends_the_run_and_is_named(tiny_llama, tmp_path):
    process, results = soak(tiny_llama, tmp_path, "--set", "guests.limits.step_fuel=1")
    assert process.returncode == 1 and f'VIOLATED "{Invariant.AS_DOCUMENTED}"' in process.stdout
    assert "step_fuel" in results["violations"][0]["detail"]


def test_a_limit_on_file_size_refuses_writes_until_it_is_lifted(process, tmp_path):
    random, ledger, disk = Random(0), Ledger(), FileSizeLimit(tmp_path)
    traffic = Traffic(Tally(), ledger, disk)
    assert traffic.write(process.client, Fact.draw(random))
    with disk.full(process.pid):
        facts = (Fact.draw(random) for _ in range(200))
        refused = next(fact for fact in facts if not traffic.write(process.client, fact))
    assert traffic.write(process.client, refused)
    ledger.audit(process.client)


def test_a_planted_loss_is_caught(serve, tiny_llama):
    server, random, ledger = serve(tiny_llama), Random(0), Ledger()
    client, facts = Client(server.url), [Fact.draw(random) for _ in range(4)]
    for index, fact in enumerate(facts):
        ledger.write(client, fact, streamed=index % 2 == 1)
    ledger.audit(client)
    recall(client, facts[-1])
    with violates(Invariant.AS_DOCUMENTED, "never sent"):
        Ledger().audit(client)

    route = f"/v1/memory/{facts[-1].namespace}"
    (lost,) = [episode["id"] for episode in server.get(route)["data"] if episode["outcome"] == facts[-1].text]
    server.http.delete(route, params={"id": lost}).raise_for_status()
    with violates(Invariant.NO_LOSS, f"1 of 4 are missing.*{facts[-1].vault}"):
        ledger.audit(client)
    with violates(Invariant.NO_LOSS, "recalled"):
        recall(client, facts[-1])
    ledger.write(client, facts[-1])
    with violates(Invariant.NO_LOSS, "`remembered`: 0"):
        ledger.write(client, facts[-1])


@pytest.mark.parametrize("kind", STREAMS)
def test_a_planted_mix_up_is_caught(client, kind):
    def events_of(stream):
        with client.stream(stream.path, stream.body) as events:
            return list(events)

    mine, theirs = (STREAMS[kind](Random(seed), DEFAULT) for seed in (1, 2))
    own, other = events_of(mine), events_of(theirs)
    mine.check(own)

    middle = len(own) // 2
    # Under this reply's id, so that only its token gives it away.
    stray = other[len(other) // 2] | {key: own[middle][key] for key in own[middle].keys() & {"id"}}
    before, after = own[:middle], own[middle + 1 :]
    for planted in [other, [*before, stray, *after], [*before, *after], [*own, own[middle]], [other[0], *own]]:
        with violates(Invariant.NO_MIX_UP):
            mine.check(planted)


def test_planted_growth_is_caught_and_a_warm_up_and_spikes_are_not():
    flat = [min(100 + 2 * second, 300) + (64 if second % 7 == 0 else 0) for second in range(450)]
    Footprint.of(flat).check(16)
    with violates(Invariant.FLAT_MEMORY, "grew by"):
        Footprint.of([mib + 0.1 * second for second, mib in enumerate(flat)]).check(16)
    with violates(Invariant.FLAT_MEMORY, "too few"):
        Footprint.of(flat[:5])


def test_a_planted_hang_and_a_planted_crash_are_caught(process):
    assert process.resident_mib() > 1
    process.check_alive()
    process.send(signal.SIGSTOP)
    with violates(Invariant.NO_HANG):
        replace(process.client, patience=0.2).get("/health")
    process.send(signal.SIGKILL)
    with violates(Invariant.NO_CRASH, "SIGKILL"):
        process.check_alive(within=60)


def test_a_stream_that_never_ends_or_is_never_cancelled_is_a_hang(client):
    endless, hasty = streams.completion(Random(0), DEFAULT, streams.ENDLESS), replace(client, patience=0.3)
    with violates(Invariant.NO_HANG):
        streams.read(hasty, endless)
    with client.stream(endless.path, endless.body) as events, violates(Invariant.NO_HANG):
        next(events)
        streams.await_idle(hasty)
    streams.await_idle(client)


def test_a_guest_must_fail_and_for_its_own_cause(client):
    with violates(Invariant.AS_DOCUMENTED, "succeeded"):
        Fault("default", b"", "step_fuel").provoke(client, Random(0))
    with pytest.raises(Refused, match="guest_not_found"):
        Fault("absent", b"", "absent").provoke(client, Random(0))


def test_a_kind_of_event_that_never_happened_fails_the_run():
    tally = Tally()
    for event in set(Event) - {Event.FULL_DISK}:
        tally.count(event)
    with violates(Invariant.COVERAGE, "no full disk$"):
        tally.check_coverage()
    tally.count(Event.FULL_DISK)
    tally.check_coverage()
