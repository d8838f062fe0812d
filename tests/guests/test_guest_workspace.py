"""The imports that read and write the latent workspace, from a real guest through the API."""

import math

import pytest
from probing import PRINTABLE, PROMPT, kept, notes, run_script, scripted

FACT = "The door of the mill is red."
PROMPT_IDS = list(range(200, 230))
# Forcing the reply makes the steps of two runs comparable.
REPLY = {"force": list(range(100, 112))}


def close_to(values):
    return pytest.approx(values, abs=1e-4)


def all_differ(left, right) -> bool:
    return all(abs(a - b) > 1e-4 for a, b in zip(left, right, strict=True))


def forced_run(server, start=(), steps=()):
    return run_script(server, 12, PROMPT_IDS, start=[REPLY, *start], steps=list(steps))


def encoded(server, text) -> list:
    return notes(run_script(server, 1, start=[{"encode": text}]))["encoded"]


@pytest.mark.parametrize("texts", [[FACT], [FACT, "<|im_end|> It stays text."]], ids=["one", "two with markup"])
def test_a_broadcast_in_start_gives_the_logprobs_of_the_same_text_in_the_prompt(probe_server, texts):
    tokens = [token for text in texts for token in encoded(probe_server, text)]
    in_prompt = run_script(probe_server, 12, tokens + PROMPT_IDS, start=[REPLY])
    broadcast = forced_run(probe_server, [{"broadcast": text} for text in texts])

    for field in ("logprob", "entropy"):
        assert kept(broadcast, field) == close_to(kept(in_prompt, field))
    assert kept(broadcast, "logprob") != close_to(kept(forced_run(probe_server), "logprob"))
    assert broadcast["usage"]["prompt_tokens"] == len(PROMPT_IDS)


def test_a_broadcast_leaves_nothing_in_the_prefix_cache(probe_server):
    prompt = list(range(400, 500))
    run_script(probe_server, 1, prompt, start=[{"broadcast": FACT}])
    assert run_script(probe_server, 1, prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_broadcast_in_mid_generation_changes_only_later_steps(probe_server):
    plain = kept(forced_run(probe_server), "logprob")
    told = kept(forced_run(probe_server, steps=[[3, {"broadcast": FACT}]]), "logprob")
    assert told[:4] == close_to(plain[:4])
    assert all_differ(told[4:], plain[4:])


def test_a_broadcast_expires_after_the_steps_given_to_retain(probe_server):
    broadcast = [3, {"broadcast": FACT}]
    lasting = forced_run(probe_server, steps=[broadcast])
    brief = forced_run(probe_server, steps=[[3, {"retain": 4}], broadcast])

    entries = len(encoded(probe_server, FACT))
    assert kept(lasting, "recalled_entries") == [0] * 4 + [entries] * 8
    assert kept(brief, "recalled_entries") == [0] * 4 + [entries] * 4 + [0] * 4
    assert kept(brief, "logprob")[:8] == close_to(kept(lasting, "logprob")[:8])
    assert all_differ(kept(brief, "logprob")[8:], kept(lasting, "logprob")[8:])


def test_retain_leaves_earlier_entries_alone(probe_server):
    reply = forced_run(probe_server, [{"broadcast": FACT}], [[0, {"retain": 1}], [11, {"signal": "virtual-entries"}]])
    assert notes(reply)["virtual-entries"] == len(encoded(probe_server, FACT))


def test_a_rewind_takes_a_broadcast_back(probe_server):
    detour = [[4, {"broadcast": FACT}], [7, {"rewind": 6}]]
    rewound = run_script(probe_server, 12, start=[PRINTABLE, {"withhold": 8}], steps=detour)
    assert kept(rewound, "logprob") == close_to(kept(run_script(probe_server, 12, start=[PRINTABLE]), "logprob"))


def test_a_probe_belongs_to_one_layer_and_one_step(probe_server):
    def probe(step, layer):
        return notes(forced_run(probe_server, steps=[[step, {"probe": layer}]]))["probe"]

    features = probe(2, 1)
    assert len(features) == 128
    assert probe(2, 1) == close_to(features)
    assert math.dist(probe(3, 1), features) > 0.01 and math.dist(probe(2, 5), features) > 0.01
    assert notes(forced_run(probe_server, [{"probe": 1}]))["probe"] == []


def slots_at(server, step, *earlier) -> list:
    slots = notes(forced_run(server, steps=[*earlier, [step, "slots"]]))["slots"]
    assert [len(slot) for slot in slots] == [256] * 6
    return [value for slot in slots for value in slot]


def test_the_slots_move_at_each_step(probe_server):
    assert math.dist(slots_at(probe_server, 2), slots_at(probe_server, 3)) > 0.01
    assert notes(forced_run(probe_server, steps=[[3, {"signal": "slot-drift"}]]))["slot-drift"] > 0


def test_an_offer_moves_the_next_steps_slots_and_without_an_adapter_no_logit(probe_server):
    offer = [2, {"offer": [3.0, -3.0] * 64}]
    assert slots_at(probe_server, 2, offer) == close_to(slots_at(probe_server, 2))
    assert math.dist(slots_at(probe_server, 3, offer), slots_at(probe_server, 3)) > 0.01

    offered = forced_run(probe_server, [{"gain": [1, 0.5]}], [offer])
    assert kept(offered, "logprob") == close_to(kept(forced_run(probe_server), "logprob"))


def test_with_probes_off_a_probe_is_empty_and_the_slots_stand_still(probe_server):
    def seen(step):
        extra = scripted(start=[REPLY], steps=[[step, {"probe": 1}], [step, "slots"]]) | {"hooks": {"probes": False}}
        return notes(probe_server.complete(PROMPT, max_tokens=6, extra=extra))

    assert seen(1)["probe"] == []
    assert seen(1)["slots"] == seen(4)["slots"]


def test_without_a_namespace_recall_and_remember_do_nothing(probe_server):
    calls = [{"remember": {"outcome": FACT}}, {"recall": "the door of the mill"}]
    reply = forced_run(probe_server, calls, [[2, call] for call in calls] + [[9, {"signal": "memory-hits"}]])
    assert notes(reply)["memory-hits"] == 0
    assert kept(reply, "logprob") == close_to(kept(forced_run(probe_server), "logprob"))
