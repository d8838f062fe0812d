"""A tiny random gpt-oss against transformers. Its window is 128 tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from scoring import EXACT, EXACT_TOLERANCE, assert_close, assert_matches, random_prompt, reference_logprobs, score

from support import gguf_files, tiny

FOLDERS = {
    "mxfp4-shards": {"pack_experts": True, "shards": 3},
    "mxfp4-rope-parameters": {"pack_experts": True, "rope_key": "rope_parameters"},
    "unquantised": {},
}
# The type of the embedding, the attention matrices and the head.
GGUFS = {"gguf-f32": Kind.F32, "gguf-q8_0": Kind.Q8_0, "gguf-mxfp4-throughout": Kind.MXFP4}


@pytest.fixture(scope="module", params=[*FOLDERS, *GGUFS])
def checkpoint(request, tmp_path_factory):
    """A path, and transformers' model with the weights that it holds."""
    source, folder = tiny.gpt_oss(), tmp_path_factory.mktemp("gpt-oss")
    if request.param in FOLDERS:
        return source.save(folder, **FOLDERS[request.param]), source.model
    path = gguf_files.write(source, folder / "tiny.gguf", GGUFS[request.param])
    return path, gguf_files.load_into(source.model, path)


@pytest.fixture(scope="module")
def reference():
    return tiny.gpt_oss().model


@pytest.mark.parametrize("step_tokens", [512, 50], ids=["whole", "chunked"])
def test_prefill_and_decode_match_on_both_sides_of_the_window(serve, checkpoint, step_tokens):
    path, model = checkpoint
    server = serve(path, EXACT | {"server.max_step_tokens": step_tokens, "server.max_concurrency": 8})
    for length in [127, 128, 129, 410]:
        assert_matches(server, model, random_prompt(length))
    assert_matches(server, model, random_prompt(100), generate=220)


def test_the_default_precision_stays_close(serve, checkpoint):
    path, model = checkpoint
    assert_close(serve(path), model, random_prompt(300), generate=110)


def test_sequences_in_one_batch_do_not_disturb_each_other(serve, tiny_gpt_oss, reference):
    server = serve(tiny_gpt_oss, EXACT | {"server.max_step_tokens": 50, "server.max_concurrency": 4})
    with ThreadPoolExecutor(6) as pool:
        batch = list(pool.map(lambda length: score(server, random_prompt(length), 40), [2, 17, 64, 129, 200, 310]))
    for scores in batch:
        scores.assert_exact(reference_logprobs(reference, scores.tokens))


def test_a_reused_prefix_never_reads_overwritten_window_entries(serve, tiny_gpt_oss, reference):
    server, first = serve(tiny_gpt_oss, EXACT), random_prompt(400)
    relatives = [first[:shared] + random_prompt(20, seed=shared) for shared in [127, 128, 129, 300]]
    for prompt, count in [(first, 200), (first, 200), *((relative, 20) for relative in relatives)]:
        # Without `echo`, which needs the whole prompt's logits and so cannot reuse anything.
        reply = server.complete(prompt, max_tokens=count, logprobs=0, ignore_eos=True, return_token_ids=True)
        (choice,) = reply["choices"]
        expected = reference_logprobs(reference, prompt + choice["token_ids"])[-count:]
        found = choice["logprobs"]["token_logprobs"]
        assert np.abs(expected[np.arange(count), choice["token_ids"]] - found).max() < EXACT_TOLERANCE


def test_the_tolerance_would_catch_rounded_yarn_bounds(reference):
    prompt = random_prompt(127)
    rounded = tiny.gpt_oss(yarn=tiny.YARN | {"truncate": True}).model
    moved = np.abs(reference_logprobs(rounded, prompt) - reference_logprobs(reference, prompt))
    assert moved[np.arange(126), prompt[1:]].max() > 10 * EXACT_TOLERANCE


def test_a_config_that_asks_for_rounded_yarn_bounds_gets_them(serve, tmp_path):
    rounded = tiny.gpt_oss(yarn=tiny.YARN | {"truncate": True})
    assert_matches(serve(rounded.save(tmp_path), EXACT), rounded.model, random_prompt(200))


def test_ids_that_have_a_row_but_no_token_can_be_generated(serve, tiny_gpt_oss):
    reply = serve(tiny_gpt_oss).complete([5], max_tokens=3, logit_bias={"1050": 100}, return_token_ids=True)
    assert (reply["choices"][0]["token_ids"], reply["choices"][0]["text"]) == ([1050] * 3, "")
