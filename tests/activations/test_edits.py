"""Each edit gives the logprobs that a forward hook gives in transformers, when scoring and when writing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hooked import SITES, fetch, logprobs_under, only_at, reference_at, scored, steer

from models.scoring import EXACT, EXACT_TOLERANCE, random_prompt
from support import tiny

PROMPT = random_prompt(10)


def clamp(direction, value):
    unit = direction / direction.norm()
    return lambda x: x + (value - x @ unit)[:, None] * unit


def assert_edited(reference, found, *edits):
    """Also that the edits show, by far more than the tolerance."""
    for tokens, logprobs in found:
        expected = logprobs_under(reference, tokens, *edits)
        np.testing.assert_allclose(logprobs, expected, atol=EXACT_TOLERANCE, rtol=0)
        assert np.abs(expected - logprobs_under(reference, tokens)).max() > 10 * EXACT_TOLERANCE


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("mode", ["add", "ablate", "clamp", "replace"])
def test_every_edit_at_every_site(pair, site, mode):
    # An activation from another text: a direction that the model uses, of a size that it knows.
    vector = torch.tensor(reference_at(pair.reference, random_prompt(6), 2, site)[5])
    value = -2 * float(vector.norm())
    options, change = {
        "add": ({"scale": -1.5}, lambda x: x - 1.5 * vector),
        "ablate": ({}, clamp(vector, 0)),
        "clamp": ({"value": value}, clamp(vector, value)),
        "replace": ({}, lambda x: vector.expand_as(x)),
    }[mode]
    controller = steer(vector=vector, layer=2, site=site, mode=mode, prompt=True, **options)
    assert_edited(pair.reference, scored(pair.server, PROMPT, controller, generate=3), (2, site, change))


def test_the_last_layer_can_be_edited(pair):
    last, vector = pair.reference.config.num_hidden_layers - 1, pair.direction() * 20
    found = scored(pair.server, PROMPT, steer(vector=vector, layer=last, prompt=True), generate=2)
    assert_edited(pair.reference, found, (last, "resid_post", lambda x: x + vector))


def test_without_prompt_an_edit_begins_at_the_pass_that_chooses_the_first_token(experts):
    vector = experts.direction()
    found = scored(experts.server, PROMPT, steer(vector=vector, layer=1), generate=4)
    assert_edited(experts.reference, found, (1, "resid_post", only_at(slice(9, None), lambda x: x + vector)))


def test_scoring_says_so_if_an_edit_leaves_out_the_prompt(experts):
    for prompt, expected in [(False, ["prompt_not_steered"]), (True, [])]:
        extra = {"controller": steer(vector=experts.direction(), layer=1, prompt=prompt)}
        reply = experts.server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0, extra=extra)
        assert [warning["code"] for warning in reply.get("extra", {}).get("warnings", [])] == expected


def test_positions_count_from_the_start_or_from_the_prompts_end_and_reach_the_reply(experts):
    prompt, vector = random_prompt(150), experts.direction() * 2
    found = scored(experts.server, prompt, steer(vector=vector, layer=0, positions=[63, 64, -2, 151]), generate=4)
    assert_edited(experts.reference, found, (0, "resid_post", only_at([63, 64, 148, 151], lambda x: x + vector)))


def test_patching_every_position_from_another_run_gives_that_runs_reply(pair):
    source = random_prompt(10, seed=1)
    rows = fetch(pair.server, source, [0])["0.0"]
    patch = steer(vector=rows, layer=0, mode="replace", positions=list(range(10)))

    def first(prompt, controller):
        reply = pair.server.complete(prompt, max_tokens=1, logprobs=5, extra={"controller": controller})
        return reply["choices"][0]["logprobs"]["top_logprobs"][0]

    assert first(PROMPT, patch) == pytest.approx(first(source, []), abs=EXACT_TOLERANCE)
    assert first(PROMPT, []).keys() != first(source, []).keys()


def test_a_chains_edits_apply_in_its_order(experts):
    vector = experts.direction()
    add, ablate = (steer(vector=vector, layer=1, mode=mode, prompt=True) for mode in ("add", "ablate"))
    for chain, change in [([add, ablate], clamp(vector, 0)), ([ablate, add], clamp(vector, vector.norm()))]:
        assert_edited(experts.reference, scored(experts.server, PROMPT, chain, generate=2), (1, "resid_post", change))


def test_every_choice_is_edited(experts):
    vector = experts.direction()
    found = scored(experts.server, PROMPT, steer(vector=vector, layer=1, prompt=True), generate=4, n=3)
    assert len({tuple(tokens) for tokens, _ in found}) == 3
    assert_edited(experts.reference, found, (1, "resid_post", lambda x: x + vector))


def reply_logprobs(server, prompt, controller, count=4):
    """Without `echo`, which would keep the request from using the cache."""
    options = {"ignore_eos": True, "return_token_ids": True, "extra": {"controller": controller}}
    reply = server.complete(prompt, max_tokens=count, logprobs=0, **options)
    (choice,) = reply["choices"]
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"], reply["usage"]


def assert_reply(reference, found, *edits):
    tokens, logprobs, _ = found
    expected = logprobs_under(reference, tokens, *edits)[-len(logprobs) :]
    np.testing.assert_allclose(logprobs, expected, atol=EXACT_TOLERANCE, rtol=0)


def test_every_branch_of_a_search_is_edited(experts):
    vector = experts.direction()
    chain = [{"name": "beam", "options": {"width": 3}}, steer(vector=vector, layer=1, prompt=True)]
    found = reply_logprobs(experts.server, PROMPT, chain, count=6)
    assert_reply(experts.reference, found, (1, "resid_post", lambda x: x + vector))


def test_the_cache_gives_and_keeps_only_what_no_edit_has_touched(serve, tiny_llama):
    server, reference = serve(tiny_llama, EXACT), tiny.llama().model
    prompt, vector = random_prompt(300), torch.linspace(-3, 3, 64)
    everywhere, late = steer(vector=vector, layer=0, prompt=True), steer(vector=vector, layer=0, positions=[200])
    edits = {
        "everywhere": (everywhere, [(0, "resid_post", lambda x: x + vector)]),
        "late": (late, [(0, "resid_post", only_at([200], lambda x: x + vector))]),
        "plain": ([], []),
    }
    cached = []
    for name in ["everywhere", "late", "plain", "late", "everywhere", "plain"]:
        controller, hooks = edits[name]
        found = reply_logprobs(server, prompt, controller)
        assert_reply(reference, found, *hooks)
        cached.append(found[2]["prompt_tokens_details"]["cached_tokens"])
    assert cached[:2] == [0, 0] and 128 <= cached[2] == cached[3] <= 200 and cached[4] == 0 and cached[5] > 200


def test_requests_in_one_batch_keep_their_own_edits_through_preemption(serve, tiny_llama):
    server = serve(tiny_llama, EXACT | {"kv.pool_mib": 1, "kv.spill": False})
    vectors = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))

    def run(index):
        controller = steer(vector=vectors[index], layer=index % 5, site=SITES[index % 4], prompt=True)
        return reply_logprobs(server, random_prompt(20, index), controller, count=200)

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(run, range(8)))
    assert server.get("/health")["engine"]["preemptions"] > 0
    reference = tiny.llama().model
    for index, found in enumerate(replies):
        assert_reply(reference, found, (index % 5, SITES[index % 4], lambda x, index=index: x + vectors[index]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vector": [1.0] * 95, "layer": 1}, "expected 96 values, found 95"),
        ({"vector": [1.0] * 96, "layer": 4}, "expected a layer below 4"),
        ({"vector": [0.0] * 96, "layer": 1, "mode": "ablate"}, "all zeros"),
        ({"vector": [1.0] * 96, "layer": 1, "mode": "clamp"}, "`value`"),
        ({"vector": [1e38] * 96, "layer": 1, "scale": 1e6}, "set-edits"),
        ({"vector": [1.0] * 96, "layer": 1, "site": "resid_pre"}, "resid_post"),
        ({"vector": [1.0] * 96, "layer": 1, "positions": list(range(1025))}, "at most 1024"),
    ],
)
def test_a_bad_edit_is_refused_with_its_cause(experts, options, cause):
    response = experts.server.post("/v1/completions", prompt=PROMPT, extra={"controller": steer(**options)})
    assert response.status_code in (400, 422)
    assert cause in response.json()["error"]["message"]
