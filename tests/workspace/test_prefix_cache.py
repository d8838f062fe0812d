"""Prompts are reused under one API key, never across keys, and reuse changes no reply."""

import pytest
from replies import COMPLETIONS, EXACT, cached, generate, ids, logprobs, prompt_of


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_a_cached_run_equals_the_cold_one(serve, request, model):
    server = serve(request.getfixturevalue(model), EXACT)
    cold, warm = (generate(server, prompt_of(200), 30) for _ in range(2))
    assert (cached(cold), cached(warm)) == (0, 192)
    assert (ids(warm), warm["choices"][0]["text"]) == (ids(cold), cold["choices"][0]["text"])
    assert logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-4)


def test_api_keys_share_no_prefix(serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": ["first", "second"]}, api_key="first")

    def reused(key):
        body = {"prompt": prompt_of(200), "max_tokens": 1}
        return cached(server.http.post(COMPLETIONS, json=body, headers={"Authorization": f"Bearer {key}"}).json())

    assert [reused(key) for key in ["first", "second", "first", "second"]] == [0, 0, 192, 192]


def test_the_cache_can_be_switched_off(serve, tiny_llama):
    server = serve(tiny_llama, {"kv.prefix_cache": False})
    assert [cached(generate(server, prompt_of(200), 1)) for _ in range(2)] == [0, 0]
