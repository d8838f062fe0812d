"""Sequences that outgrow the context or the KV pool: sliding and spilling, or strict errors."""

import pytest
from replies import COMPLETIONS, EXACT, STRICT, engine, error_of, generate, ids, logprobs, prompt_of

from support import Server
from support.server import eventually

CONTEXT = 256
SHORT = EXACT | {"model.context_length": CONTEXT, "kv.keep_first": 32}
SLIDE = {"kv.overflow": "slide"}
SMALL_POOL = EXACT | {"kv.pool_mib": 1}
PAGE_TOKENS = 32
# What becomes of evicted text is tested with memory.
NO_RECALL = {"memory": {"recall": False}}


@pytest.fixture(scope="module")
def sliding(tiny_llama):
    with Server(tiny_llama, SHORT | SLIDE) as server:
        yield server


@pytest.fixture(scope="module")
def roomy(tiny_llama):
    with Server(tiny_llama, EXACT) as server:
        yield server


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_generation_goes_on_past_the_context_and_says_what_it_evicted(serve, request, model):
    server = serve(request.getfixturevalue(model), SHORT | SLIDE)
    reply = generate(server, prompt_of(100), 2 * CONTEXT, extra=NO_RECALL)
    evicted, total = reply["extra"]["evicted_tokens"], reply["usage"]["total_tokens"]
    assert reply["usage"]["completion_tokens"] == 2 * CONTEXT
    # The last token is never read, so it needs no place.
    assert total - 1 - CONTEXT <= evicted < total - 32
    eventually(lambda: engine(server)["evicted_tokens"] == evicted, "the evictions to be counted")


def test_nothing_changes_until_the_context_is_full(sliding, roomy):
    slid, whole = (generate(server, prompt_of(100), CONTEXT, extra=NO_RECALL) for server in [sliding, roomy])
    assert logprobs(slid)[:100] == pytest.approx(logprobs(whole)[:100], abs=1e-4)
    assert logprobs(slid) != pytest.approx(logprobs(whole), abs=1e-4)
    assert whole["extra"]["evicted_tokens"] == 0


def test_a_window_slides_before_the_context_is_full(serve, tiny_llama):
    server = serve(tiny_llama, SLIDE | {"kv.window": 128, "kv.keep_first": 32})
    assert generate(server, prompt_of(20), 400, extra=NO_RECALL)["extra"]["evicted_tokens"] >= 419 - 128 - 32


def test_an_oversized_prompt_keeps_its_start_and_its_end(sliding):
    def answer(prompt):
        reply = generate(sliding, prompt, 4, extra=NO_RECALL)
        assert reply["usage"]["prompt_tokens"] == 1000 and reply["extra"]["evicted_tokens"] >= 1000 - CONTEXT
        return logprobs(reply)

    prompt = prompt_of(1000)
    expected = pytest.approx(answer(prompt), abs=1e-4)
    assert answer(prompt[:400] + prompt_of(100, seed=1) + prompt[500:]) == expected
    assert answer(prompt_of(16, seed=1) + prompt[16:]) != expected
    assert answer(prompt[:-20] + prompt_of(16, seed=1) + prompt[-4:]) != expected


@pytest.mark.parametrize("stream", [False, True])
def test_strict_refuses_an_oversized_prompt(serve, tiny_llama, stream):
    server = serve(tiny_llama, SHORT, config=STRICT)
    error = error_of(server.post(COMPLETIONS, prompt=prompt_of(1000), stream=stream))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    reply = generate(server, prompt_of(CONTEXT - 6), 1000)
    assert (reply["usage"]["completion_tokens"], reply["extra"]["evicted_tokens"]) == (6, 0)


def test_a_pool_smaller_than_the_context_bounds_a_request_and_serves_the_next(serve, tiny_llama, roomy):
    server = serve(tiny_llama, SMALL_POOL, config=STRICT)
    capacity = engine(server)["pages_total"] * PAGE_TOKENS
    assert error_of(server.post(COMPLETIONS, prompt=prompt_of(capacity + 40)))["code"] == "context_length_exceeded"
    reply = generate(server, prompt_of(capacity - 40), 200)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (40, "length")
    assert ids(generate(server, prompt_of(50), 20)) == ids(generate(roomy, prompt_of(50), 20))
    eventually(lambda: engine(server)["pages_used"] == 0, "the pages to be freed")


@pytest.mark.parametrize("spill", [True, False], ids=["spilling", "recomputing"])
def test_sequences_that_do_not_fit_together_take_turns_with_unchanged_replies(serve, tiny_llama, roomy, spill):
    server = serve(tiny_llama, SMALL_POOL | {"kv.spill": spill})
    # Four prompts fit in the pool, and their replies do not.
    share = engine(server)["pages_total"] * PAGE_TOKENS // 8
    prompts = [prompt_of(share, seed) for seed in range(4)]
    reply = generate(server, prompts, 2 * share)
    assert ids(reply) == ids(generate(roomy, prompts, 2 * share))
    assert reply["extra"]["evicted_tokens"] == 0

    eventually(lambda: engine(server)["running"] == 0, "the last step to be counted")
    health = server.get("/health")
    assert health["engine"]["preemptions"] > 0
    assert health["kv"]["spill"] == (health["engine"]["spills"] > 0) == spill
    assert health["engine"]["spilled_bytes"] == 0
