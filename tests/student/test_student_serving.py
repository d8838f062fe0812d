"""Guests, the prefix cache and /health, on a model whose state cannot simply be cut short."""

import json

import numpy as np
import pytest
import torch
from folders import config_of
from reference import load_student

from models.scoring import EXACT, EXACT_TOLERANCE, random_prompt, reference_logprobs, score
from support import Server
from workspace.replies import cached, generate, ids, logprobs, steps

STEERED_LAYER = 1
# A special token is missing from a reply's text, and yet breaks a phrase.
NO_SPECIALS = dict.fromkeys(range(1000, 1021), -100)


@pytest.fixture(scope="module", params=["gpt_oss", "llama"])
def student(request, lively_students):
    return lively_students[request.param]


@pytest.fixture(scope="module")
def reference(student):
    return load_student(student)


@pytest.fixture(scope="module")
def direction(student) -> list[float]:
    return [(-1.0) ** index for index in range(config_of(student)["hidden_size"])]


@pytest.fixture(scope="module")
def server(student, direction, tmp_path_factory):
    assets = tmp_path_factory.mktemp("guests") / "steer.assets"
    assets.mkdir()
    layers = [{"layer": STEERED_LAYER, "vector": direction, "bias": 0}]
    (assets / "direction.json").write_text(json.dumps({"version": 1, "kind": "direction", "layers": layers}))
    with Server(student, EXACT, guests=[assets]) as server:
        yield server


def under(name: str, **options) -> dict:
    return {"controller": {"name": name, "options": options}, "trace": True}


def assert_generated_by(model, prompt: list[int], reply: dict):
    (tokens,) = ids(reply)
    expected = reference_logprobs(model, prompt + tokens)[np.arange(-len(tokens), 0), tokens]
    assert logprobs(reply) == pytest.approx(expected.tolist(), abs=EXACT_TOLERANCE)


@pytest.mark.parametrize("length", [5, 110, 250])
def test_a_rewind_leaves_no_trace_of_the_tokens_that_it_took_back(server, reference, length):
    prompt = random_prompt(length)
    plain = generate(server, prompt, 60, logit_bias=NO_SPECIALS)["choices"][0]["text"]
    # A random model also writes bytes that are no text, so each phrase is a stretch without any.
    stretches = [part for start in range(len(plain) - 12) if (part := plain[start : start + 12]).isascii()]
    phrases = [stretches[len(stretches) // 3], stretches[-1]]
    reply = generate(server, prompt, 60, logit_bias=NO_SPECIALS, extra=under("phrase-ban", phrases=phrases))
    assert not any(phrase in reply["choices"][0]["text"] for phrase in phrases)
    assert sum(step["rewound"] for step in steps(reply)) > 1

    assert_generated_by(reference, prompt, reply)
    never_there = score(server, prompt + ids(reply)[0]).logprobs[-60:]
    assert logprobs(reply) == pytest.approx(never_there, abs=EXACT_TOLERANCE)


def test_a_hold_that_outgrows_the_pool_fails_its_request_and_not_the_next(serve, lively_students):
    server = serve(lively_students["llama"], {"kv.pool_mib": 1, "server.max_concurrency": 1})
    request = {"prompt": [5], "max_tokens": 300, "ignore_eos": True, "extra": under("phrase-ban", phrases=["x" * 128])}
    response = server.post("/v1/completions", **request)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "VRAM_OOM")
    *_, failure, done = server.stream("/v1/completions", **request)
    assert (failure["error"]["code"], done) == ("VRAM_OOM", "[DONE]")
    assert generate(server, [5], 20)["usage"]["completion_tokens"] == 20


def test_steering_changes_the_reply_unless_its_scale_is_zero(server):
    prompt = random_prompt(20)
    plain = generate(server, prompt, 24, extra={"hooks": False})
    assert ids(generate(server, prompt, 24, extra=under("steer"))) != ids(plain)
    unmoved = generate(server, prompt, 24, extra=under("steer", scale=0))
    assert ids(unmoved) == ids(plain) and logprobs(unmoved) == pytest.approx(logprobs(plain), abs=1e-4)


def test_steering_adds_its_direction_after_a_kda_layers_mixer(server, reference, direction):
    # Small enough for the host not to clip it.
    prompt, scale = random_prompt(120), 0.05
    reply = generate(server, prompt, 24, extra=under("steer", scale=scale))

    def steer(_module, _inputs, outputs):
        outputs[0][:, len(prompt) - 1 :] += scale * torch.tensor(direction)

    with reference.model.layers[STEERED_LAYER].self_attn.register_forward_hook(steer):
        assert_generated_by(reference, prompt, reply)
    with pytest.raises(AssertionError):
        assert_generated_by(reference, prompt, reply)


def test_a_repeated_prompt_is_reused_with_the_same_result(server, reference):
    prompt = random_prompt(600)
    cold, warm = (generate(server, prompt, 30) for _ in range(2))
    assert cached(cold) == 0 and len(prompt) // 2 <= cached(warm) < len(prompt)
    assert ids(warm) == ids(cold) and logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-4)
    assert_generated_by(reference, prompt, warm)


def test_a_prompt_that_shares_only_a_beginning_gets_no_later_state(server, reference):
    first = random_prompt(400, seed=1)
    (answer,) = ids(generate(server, first, 40))
    for shared in [100, 256, 390, 440]:
        prompt = (first + answer)[:shared] + random_prompt(20, seed=shared)
        reply = generate(server, prompt, 8)
        assert cached(reply) <= shared
        assert_generated_by(reference, prompt, reply)


def test_health_says_which_hooks_are_off_and_why(server, student):
    hooks = server.get("/health")["hooks"]
    assert hooks["kv_append"] is False and hooks["recall_layers"] == []
    assert hooks["unavailable"].keys() == {"kv_append", "mid_reply_recall"}
    assert all(isinstance(reason, str) and reason for reason in hooks["unavailable"].values())
    assert hooks["layers"] == list(range(1, config_of(student)["num_hidden_layers"], 4))
