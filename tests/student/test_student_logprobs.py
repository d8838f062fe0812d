"""A served student against the PyTorch reference. Its window is 128 tokens."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from folders import config_of, edited
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from reference import load_student
from safetensors.torch import load_file, save_file

from models.scoring import (
    EXACT,
    EXACT_TOLERANCE,
    assert_close,
    assert_matches,
    random_prompt,
    reference_logprobs,
    score,
)
from support import Server

# Written once, with logprobs from `reference.py`. Every later host must open it as it is, so it is never rebuilt.
FROZEN = Path(__file__).parent / "fixtures/version-1"


@pytest.fixture(scope="module", params=["gpt_oss", "llama"])
def student(request, lively_students) -> Path:
    return lively_students[request.param]


@pytest.fixture(scope="module")
def reference(student):
    return load_student(student)


@pytest.fixture(scope="module")
def server(student):
    with Server(student, EXACT | {"server.max_step_tokens": 512}) as server:
        yield server


@pytest.mark.parametrize("length", [3, 129, 300])
def test_a_prompt_scored_in_one_step_matches(server, reference, length):
    assert_matches(server, reference, random_prompt(length))


@pytest.mark.parametrize("step_tokens", [3, 50])
def test_a_prompt_scored_in_small_steps_matches(serve, student, reference, step_tokens):
    server = serve(student, EXACT | {"server.max_step_tokens": step_tokens, "server.max_concurrency": 2})
    assert_matches(server, reference, random_prompt(300))


@pytest.mark.parametrize("length", [1, 120])
def test_generation_matches_across_the_windows_edge(server, reference, length):
    assert_matches(server, reference, random_prompt(length), generate=300 - length)


def test_the_default_precision_stays_close(serve, student, reference):
    assert_close(serve(student), reference, random_prompt(200), generate=100)


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_quantising_at_load_rounds_the_mixers_and_leaves_mxfp4_experts_alone(
    serve, lively_students, fresh_students, tmp_path, family
):
    stored = load_file(fresh_students[family] / "model.safetensors")
    lively = load_file(lively_students[family] / "model.safetensors")
    folder = edited(fresh_students[family], tmp_path / "student")
    save_file({name: lively.get(name, tensor) for name, tensor in stored.items()}, folder / "model.safetensors")
    scores = score(serve(folder, EXACT | {"model.quantize": "Q8_0"}), random_prompt(150), generate=20)

    model = load_student(folder)
    assert scores.errors(reference_logprobs(model, scores.tokens)).max() > 10 * EXACT_TOLERANCE
    # Routers, and the small second halves of KDA's gates, keep their type.
    whole = ("router.weight", "f_b_proj.weight", "g_b_proj.weight")
    for name, weight in model.named_parameters():
        if name.endswith("weight") and not name.endswith(whole) and weight.dim() == 2:
            weight.copy_(torch.from_numpy(quants.dequantize(quants.quantize(weight.numpy(), Kind.Q8_0), Kind.Q8_0)))
    scores.assert_exact(reference_logprobs(model, scores.tokens))


@pytest.mark.parametrize("window", [127, 129])
def test_the_comparison_fails_against_a_window_that_is_off_by_one(server, student, window):
    scores = score(server, random_prompt(300))
    errors = scores.errors(reference_logprobs(load_student(student, sliding_window=window), scores.tokens))
    assert errors[:127].max() < EXACT_TOLERANCE and errors.max() > 10 * EXACT_TOLERANCE


def test_the_tolerance_would_catch_a_fault_in_any_tensor_of_a_mixer(student):
    model, prompt = load_student(student), random_prompt(40)
    sound = reference_logprobs(model, prompt)
    for layer in model.model.layers[:2]:
        for name, weight in layer.self_attn.named_parameters():
            weight.neg_()
            moved = np.abs(reference_logprobs(model, prompt) - sound)[np.arange(39), prompt[1:]]
            assert moved.max() > 10 * EXACT_TOLERANCE, name
            weight.neg_()


def test_a_tpa_layer_follows_its_entry_in_the_mask_schedule(serve, student, reference, tmp_path):
    # Llama's student has a second TPA layer, which keeps its window.
    folder = edited(student, tmp_path / "full", layer_types=["full_attention", *config_of(student)["layer_types"][1:]])
    scores = score(serve(folder, EXACT | {"server.max_step_tokens": 100}), random_prompt(250), generate=50)
    scores.assert_exact(reference_logprobs(load_student(folder), scores.tokens))
    assert scores.errors(reference_logprobs(reference, scores.tokens)).max() > 10 * EXACT_TOLERANCE


def test_sequences_in_a_batch_get_what_they_get_alone(serve, server, student, reference):
    prompts = [random_prompt(length) for length in [2, 17, 64, 129, 200, 260]]
    crowded = serve(student, EXACT | {"server.max_step_tokens": 50, "server.max_concurrency": 4})
    with ThreadPoolExecutor(len(prompts)) as pool:
        batch = list(pool.map(lambda prompt: score(crowded, prompt, 40), prompts))
    for scores in batch:
        scores.assert_exact(reference_logprobs(reference, scores.tokens))
        assert scores.logprobs == pytest.approx(score(server, scores.tokens).logprobs, abs=EXACT_TOLERANCE)


def test_a_version_1_student_gives_its_recorded_logprobs(serve):
    recorded = json.loads((FROZEN / "logprobs.json").read_text())
    assert config_of(FROZEN)["student_format_version"] == 1
    found = score(serve(FROZEN, EXACT), recorded["tokens"]).logprobs
    assert found == pytest.approx(recorded["logprobs"], abs=EXACT_TOLERANCE)
