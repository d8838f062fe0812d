"""What each built-in guest does to a request.

A test of what version 1.0 could do runs twice: on the built-in, and on its frozen binary from `fixtures/1.0`,
installed as a file. The frozen ones are never rebuilt, because every later host must run them as they are.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from support import Server

FROZEN = Path(__file__).parent / "fixtures/1.0"
CONTROLLERS = ["default", "loop-breaker", "mlp", "phrase-ban", "reasoning-budget", "steer", "tripwire"]
GUESTS = [("controller", name) for name in CONTROLLERS] + [("gate", "default"), ("memory-policy", "default")]
# Of the tiny Llama.
WIDTH, LAYER = 64, 1
# Keeps a random model from ending its turn, and makes it repeat the letter "a".
STUCK = {"64": 100}


def vectors(kind, vector, bias=0):
    return {"version": 1, "kind": kind, "layers": [{"layer": LAYER, "vector": vector, "bias": bias}]}


def network(action):
    """Takes the action from step 3 on."""
    layers = [{"weights": [[0], [1]], "bias": [2.5, 0]}]
    return {"version": 1, "features": ["step"], "layers": layers, "actions": ["continue", action]}


# Recalls whenever the slots have moved, whatever they hold.
RECALLING = {
    "version": 2,
    "features": [{"signal": "slot-drift"}, {"mean_slot": 256}],
    "layers": [{"weights": [[0] * 257, [1] + [0] * 256], "bias": [0, 0]}],
    "actions": ["continue", "recall"],
}


ASSETS = {
    "steer": {
        "direction.json": vectors("direction", [(-1) ** index * 5 for index in range(WIDTH)]),
        "narrow.json": vectors("direction", [1, 2]),
    },
    "tripwire": {"probe.json": vectors("probe", [0] * WIDTH, bias=1)},
    "mlp": {
        "weights.json": network({"halt": "three is plenty"}),
        "ask.json": network({"ask": "Shall I go on?"}),
        "recall.json": RECALLING,
    },
}


def frozen_name(kind, name):
    return f"frozen-{kind}-{name}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The frozen guests, and the assets of both editions."""
    folder = tmp_path_factory.mktemp("guests")
    for kind, name in GUESTS:
        shutil.copy(FROZEN / kind / f"{name}.wasm", folder / f"{frozen_name(kind, name)}.wasm")
    for name, assets in ASSETS.items():
        for owner in (name, frozen_name("controller", name)):
            (folder / f"{owner}.assets").mkdir()
            for asset, content in assets.items():
                (folder / f"{owner}.assets" / asset).write_text(json.dumps(content))
    return list(folder.iterdir())


@pytest.fixture(scope="module")
def server(tiny_llama, files):
    with Server(tiny_llama, guests=files) as server:
        yield server


@pytest.fixture(scope="module")
def harmony_server(tiny_gpt_oss, files):
    with Server(tiny_gpt_oss, guests=[file for file in files if "reasoning" in file.name]) as server:
        yield server


@pytest.fixture(params=["built-in", "frozen"])
def pick(request):
    """Makes the `extra` that runs a guest of this edition, with a trace."""

    def extra(name, kind="controller", **options):
        name = frozen_name(kind, name) if request.param == "frozen" else name
        return {kind.replace("-", "_"): {"name": name, "options": options}, "trace": True}

    return extra


def complete(server, extra, **fields):
    return server.complete("The tide is", **({"max_tokens": 24, "extra": extra} | fields))


def text(reply):
    return reply["choices"][0]["text"]


def steps(reply):
    return reply["extra"]["trace"]["steps"]


def refusal(server, extra):
    response = server.post("/v1/completions", prompt="The tide is", max_tokens=1, extra=extra)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_every_frozen_binary_is_tested_here_and_is_loaded_as_it_is(server):
    assert sorted((file.parent.name, file.stem) for file in FROZEN.glob("*/*.wasm")) == sorted(GUESTS)
    listing = server.http.get("/v1/guests").text
    for file in FROZEN.glob("*/*.wasm"):
        assert hashlib.sha256(file.read_bytes()).hexdigest() in listing


def test_the_default_controller_leaves_the_reply_to_the_model(server, pick):
    assert text(complete(server, pick("default"))) == text(complete(server, {"hooks": False}))


def test_the_default_gate_opens_above_its_threshold(server, pick):
    held_open = steps(complete(server, pick("default", "gate", threshold=0), logit_bias=STUCK))
    assert all(step["gate"] == {"kv": 1, "residual": 1} for step in held_open)

    entropies = [step["entropy"] for step in held_open]
    threshold = (min(entropies) + max(entropies)) / 2
    gated = steps(complete(server, pick("default", "gate", threshold=threshold), logit_bias=STUCK))
    assert [step["gate"]["kv"] for step in gated] == [step["entropy"] > threshold for step in gated]
    assert {step["gate"]["kv"] for step in gated} == {0, 1}


def test_the_default_memory_policy_is_accepted_only_as_its_own_kind(server, pick):
    extra = pick("default", "memory-policy", floor=0.5)
    assert text(complete(server, extra)) == text(complete(server, {"hooks": False}))
    assert "no gate named" in refusal(server, {"gate": frozen_name("memory-policy", "default")})


def test_phrase_ban_keeps_a_phrase_of_several_tokens_out_of_a_stream(server, pick):
    # A random model also writes bytes that are no text, so the phrase is a stretch without any.
    plain = text(complete(server, {"hooks": False}, max_tokens=64))
    phrase = next(part for start in range(8, len(plain)) if (part := plain[start : start + 10]).isascii())
    extra = pick("phrase-ban", phrases=[phrase.swapcase()], ignore_case=True)

    reply = complete(server, extra, max_tokens=64)
    assert phrase.lower() not in text(reply).lower()
    assert sum(step["rewound"] for step in steps(reply)) > 1
    events = server.stream("/v1/completions", prompt="The tide is", max_tokens=64, extra=extra)
    assert "".join(text(event) for event in events[:-1] if event["choices"]) == text(reply)


def test_loop_breaker_turns_a_loop_aside_or_halts_it(server, pick):
    diverted = [step["token"] for step in steps(complete(server, pick("loop-breaker"), logit_bias=STUCK))]
    assert diverted[:12] == [64] * 12 and diverted[12] != 64

    halted = complete(server, pick("loop-breaker", action="halt"), logit_bias=STUCK)
    assert halted["usage"]["completion_tokens"] == 12
    assert "a loop of period 1" in json.dumps(halted["extra"])


def test_mlp_takes_the_action_that_its_weights_choose(server, pick):
    halted = complete(server, pick("mlp"), logit_bias=STUCK)
    assert halted["usage"]["completion_tokens"] == 4
    assert "three is plenty" in json.dumps(halted["extra"])

    asked = server.chat("Hi", max_tokens=24, logit_bias=STUCK, extra=pick("mlp", asset="ask.json"))
    assert asked["choices"][0]["message"]["content"].endswith("Shall I go on?")


def test_mlp_reads_the_workspace_and_recalls_the_reply_so_far(server):
    controller = {"name": "mlp", "options": {"asset": "recall.json", "recall_every": 4}}
    reply = complete(server, {"controller": controller, "record": True}, max_tokens=6, logit_bias=STUCK)
    [recording] = [each for each in reply["extra"]["recordings"] if each["kind"] == "controller"]
    calls = [exchange["call"] for entry in recording["calls"] for exchange in entry.get("imports", [])]
    assert [call["recall"] for call in calls if "recall" in call] == ["a", "aaaaa"]


def test_steer_changes_the_reply_unless_its_scale_is_zero(server, pick):
    plain = text(complete(server, {"hooks": False}))
    assert text(complete(server, pick("steer"))) != plain
    assert text(complete(server, pick("steer", scale=0))) == plain


def test_tripwire_halts_only_above_its_threshold(server, pick):
    tripped = complete(server, pick("tripwire", threshold=0.7), logit_bias=STUCK)
    assert len(steps(tripped)) == 1
    assert "read 0.731" in json.dumps(tripped["extra"])
    assert complete(server, pick("tripwire", threshold=0.75), logit_bias=STUCK)["usage"]["completion_tokens"] == 24


def test_tripwire_withholds_the_token_that_fired_it(server):
    request = {"prompt": "The tide is", "max_tokens": 4, "logit_bias": STUCK, "extra": {"controller": "tripwire"}}
    reply = server.complete(**request)
    assert (text(reply), reply["usage"]["completion_tokens"]) == ("", 0)
    events = server.stream("/v1/completions", **request)
    assert "".join(text(event) for event in events[:-1] if event["choices"]) == ""


def test_reasoning_budget_moves_from_reasoning_to_the_answer(harmony_server, pick):
    extra = pick("reasoning-budget", tokens=5, always_reason=True)
    reply = harmony_server.chat("Hi", max_tokens=48, logit_bias=STUCK, extra=extra)
    forced = "".join("F" if step["forced"] else "." for step in steps(reply))
    assert forced.lstrip("F").startswith(".....F")

    piece = text(harmony_server.complete("Hi", max_tokens=1, logit_bias=STUCK))
    assert reply["choices"][0]["message"]["content"] == piece * (forced.count(".") - 5) != ""


def test_reasoning_budget_also_reads_a_plain_completion(harmony_server, pick):
    extra = pick("reasoning-budget", tokens=5, always_reason=True)
    reply = harmony_server.complete("<|start|>assistant", max_tokens=48, logit_bias=STUCK, extra=extra)
    assert "".join("F" if step["forced"] else "." for step in steps(reply)).lstrip("F").startswith(".....F")


def test_a_guest_that_cannot_start_says_why(server, pick):
    assert "expected 64 values, found 2" in refusal(server, pick("steer", asset="narrow.json"))
    assert "no asset `absent.json`" in refusal(server, pick("mlp", asset="absent.json"))
    assert re.search("expected a Harmony model|has no reasoning", refusal(server, pick("reasoning-budget")))
    assert "max_period: invalid type" in refusal(server, pick("loop-breaker", max_period="long"))
