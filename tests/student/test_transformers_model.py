"""A student's folder in transformers, against the server."""

from pathlib import Path

import pytest
import torch
from folders import config_of, edited, enlivened, init
from transformers import AutoModelForCausalLM

from models.scoring import EXACT, assert_matches, random_prompt
from support import Server, jobs, tiny
from ws_train.model import attention, delta_rule

STILL = {f"{kind}_rate": 0 for kind in ("input", "output", "vector")} | {"steps_a": 1, "steps_b": 0, "steps_c": 0}


def rewritten(teacher: Path, student: Path, folder: Path) -> Path:
    """The student as the trainer writes it, after a step that changes nothing."""
    jobs.distil(jobs.distillation(folder, teacher, student, **STILL))
    return folder / "out/phase-a"


def load(folder: Path, dtype: torch.dtype = torch.float32):
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, dtype=dtype, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def greedy(server: Server, prompt: list[int], count: int) -> list[int]:
    reply = server.complete(prompt, max_tokens=count, return_token_ids=True, ignore_eos=True)
    return reply["choices"][0]["token_ids"]


@pytest.fixture(scope="module", params=["gpt_oss", "llama"])
def student(request, lively_students, tmp_path_factory) -> Path:
    teacher = request.getfixturevalue(f"tiny_{request.param}")
    return rewritten(teacher, lively_students[request.param], tmp_path_factory.mktemp("rewritten"))


@pytest.fixture(scope="module")
def model(student):
    return load(student)


@pytest.fixture(scope="module")
def server(student):
    with Server(student, EXACT) as server:
        yield server


@pytest.mark.parametrize("length", [3, 129, 300])
def test_its_logprobs_are_the_servers(server, model, length):
    assert_matches(server, model, random_prompt(length))


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_so_are_those_of_the_other_families_students(serve, tmp_path, family):
    teacher = getattr(tiny, family)().save(tmp_path / "teacher")
    student = rewritten(teacher, enlivened(init(teacher, tmp_path / "fresh"), tmp_path / "lively"), tmp_path)
    assert_matches(serve(student, EXACT), load(student), random_prompt(140))


def test_generate_gives_the_servers_tokens_across_the_windows_edge(server, model):
    prompt = random_prompt(110)
    found = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert found[0, 110:].tolist() == greedy(server, prompt, 40)


def test_a_batch_that_is_padded_on_the_left_generates_what_each_prompt_does_alone(server, model):
    prompts = [random_prompt(length) for length in (2, 37, 150)]
    tokens = torch.tensor([[0] * (150 - len(prompt)) + prompt for prompt in prompts])
    found = model.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=8, eos_token_id=None)
    assert found[:, 150:].tolist() == [greedy(server, prompt, 8) for prompt in prompts]


def test_beam_search_finds_the_same_with_the_cache_as_without(model):
    options = {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 3, "eos_token_id": None}
    cached, plain = (model.generate(torch.tensor([random_prompt(9)]), use_cache=on, **options) for on in (True, False))
    assert torch.equal(cached, plain)


@torch.inference_mode()
def test_the_cache_takes_pieces_of_any_length_and_stops_growing(model):
    tokens, cache, logits, sizes = torch.tensor([random_prompt(300)]), None, [], []
    for piece in tokens.split([1, 2, 140, 33, 1, 123], 1):
        output = model(piece, past_key_values=cache, use_cache=True)
        own, cache = output.to_tuple()
        logits.append(own)
        sizes.append(sum(part.untyped_storage().nbytes() for layer in cache.layers for part in layer.memory))
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits, atol=1e-3, rtol=0)
    assert sizes[1] < sizes[2] == sizes[-1]


def test_a_tpa_layer_with_full_attention_generates_the_servers_tokens(serve, student, tmp_path):
    folder = edited(student, tmp_path / "full", layer_types=["full_attention"] * len(config_of(student)["layer_types"]))
    server, model, prompt = serve(folder, EXACT), load(folder), random_prompt(200)
    assert_matches(server, model, prompt)
    found = model.generate(torch.tensor([prompt]), max_new_tokens=10, eos_token_id=None)
    assert found[0, 200:].tolist() == greedy(server, prompt, 10)


def test_in_bf16_its_loss_stays_close(student, model):
    tokens = torch.tensor([random_prompt(200)])
    exact, halved = (own(tokens, labels=tokens).loss.item() for own in (model, load(student, torch.bfloat16)))
    assert halved == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("window", [None, 5])
def test_attention_in_blocks_of_queries_equals_attention_at_once(monkeypatch, window):
    query, key, value = torch.randn(3, 2, 40, 3, 8, generator=torch.Generator().manual_seed(0))
    inputs = (query[:, 7:], key, value, torch.tensor([0.5, 2.0, -1.0]), window, None)
    whole = attention.attend(query, *inputs[1:])[:, 7:]
    monkeypatch.setattr(attention, "QUERY_BLOCK", 12)
    torch.testing.assert_close(attention.attend(*inputs), whole)


def random_steps(rate: float, count: int = 75) -> tuple[delta_rule.Steps, torch.Tensor]:
    """Keys that are much alike, and decays from none to `rate` side by side."""
    generator = torch.Generator().manual_seed(1)
    query, key, value, spread = torch.randn(4, 2, count, 3, 16, generator=generator)
    key, strength = torch.nn.functional.normalize(key + 2, dim=-1), torch.rand(2, count, 3, generator=generator)
    steps = [query / 16, key, value, -rate * (3 * spread).sigmoid() ** 4, strength]
    state = torch.randn(2, 3, 16, 16, generator=generator)
    return delta_rule.Steps(*(part.requires_grad_() for part in steps)), state.requires_grad_()


@pytest.mark.parametrize("rate", [0.0, 0.1, 10.0, 1e4])
def test_the_chunked_delta_rule_has_the_recurrent_ones_values_and_gradients(rate):
    steps, state = random_steps(rate)
    results = []
    for form in (delta_rule.chunked, delta_rule.recurrent):
        output, last = form(steps, state)
        results.append([output, last, *torch.autograd.grad(output.sin().sum() + last.sin().sum(), [*steps, state])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
