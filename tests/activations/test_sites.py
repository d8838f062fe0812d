"""What is read at each site is what forward hooks read in transformers."""

import json

import numpy as np
import pytest
import torch
from hooked import SITES, assert_near, fetch, noted, reference_at, steer

from models.scoring import EXACT, EXACT_TOLERANCE, random_prompt
from support import tiny


@pytest.mark.parametrize("site", SITES)
def test_every_site_of_the_first_a_middle_and_the_last_layer(pair, site):
    layers = [0, 2, pair.reference.config.num_hidden_layers - 1]
    prompts = [random_prompt(12), random_prompt(1)]
    found = fetch(pair.server, prompts, layers, site=site)
    assert len(found) == len(prompts) * (len(layers) + 1)
    for index, prompt in enumerate(prompts):
        assert found[f"{index}.tokens"].tolist() == prompt
        for layer in layers:
            assert_near(found[f"{index}.{layer}"], reference_at(pair.reference, prompt, layer, site))


def test_a_long_prompt_is_read_whole_though_it_is_cached(experts):
    prompt = random_prompt(300)
    expected = reference_at(experts.reference, prompt, 2, "resid_post")
    experts.server.complete(prompt, max_tokens=1)
    for positions, rows in {"all": expected, "last": expected[-1:], "mean": expected.mean(0)[None]}.items():
        assert_near(fetch(experts.server, prompt, [2], positions=positions)["0.2"], rows)


def test_a_pass_that_stopped_early_leaves_nothing_in_the_cache(experts):
    prompt = random_prompt(200, seed=1)
    fetch(experts.server, prompt, [0])
    assert_near(
        fetch(experts.server, prompt, [3], positions="last")["0.3"],
        reference_at(experts.reference, prompt, 3, "resid_post")[-1:],
    )


def test_a_reading_comes_after_the_edits_at_its_place(experts):
    prompt, direction = random_prompt(20), experts.direction()
    extra = {"controller": steer(vector=direction, layer=1, mode="ablate", prompt=True)}
    plain, ablated = (fetch(experts.server, prompt, [1], **fields)["0.1"] for fields in ({}, {"extra": extra}))
    assert np.abs(ablated @ direction.numpy()).max() < 1e-4 * np.abs(plain @ direction.numpy()).max()


def test_the_lens_is_the_final_norm_and_the_head_on_a_layers_output(pair):
    prompt, layers = random_prompt(9), [1, pair.reference.config.num_hidden_layers - 1]
    extra = {"controller": {"name": "lens", "options": {"layers": layers, "top": 4}}, "trace": True}
    reply = pair.server.complete(prompt, max_tokens=3, ignore_eos=True, return_token_ids=True, extra=extra)
    written, steps = reply["choices"][0]["token_ids"], noted(reply, "lens")
    assert [step[-1]["top"][0]["token"] for step in steps] == written
    for place, layer in enumerate(layers):
        outputs = reference_at(pair.reference, prompt + written, layer, "resid_post")[len(prompt) - 1 : -1]
        with torch.inference_mode():
            best = pair.reference.lm_head(pair.reference.model.norm(torch.tensor(outputs))).log_softmax(-1).topk(4)
        assert [[it["token"] for it in step[place]["top"]] for step in steps] == best.indices.tolist()
        found = [[it["logprob"] for it in step[place]["top"]] for step in steps]
        np.testing.assert_allclose(found, best.values, atol=EXACT_TOLERANCE)


@pytest.mark.parametrize("site", SITES)
def test_a_tripwire_scores_the_prompt_and_each_step(serve, tiny_llama, tmp_path, site):
    vector, prompt = np.random.default_rng(0).normal(size=64) / 16, random_prompt(70)
    probe = {"version": 2, "kind": "probe", "site": site}
    probe["layers"] = [{"layer": 4, "vector": vector.tolist(), "bias": -0.5}]
    (assets := tmp_path / "tripwire.assets").mkdir()
    (assets / "probe.json").write_text(json.dumps(probe))
    server = serve(tiny_llama, EXACT, guests=[assets])

    def run(**options):
        extra = {"controller": {"name": "tripwire", "options": options}, "trace": True}
        return server.complete(prompt, max_tokens=4, ignore_eos=True, return_token_ids=True, extra=extra)

    reply = run(threshold=1, prompt=True)
    rows = reference_at(tiny.llama().model, prompt + reply["choices"][0]["token_ids"], 4, site)
    expected = 1 / (1 + np.exp(0.5 - rows @ vector))
    np.testing.assert_allclose(noted(reply, "prompt-scores")[0], expected[:70], atol=1e-4)
    np.testing.assert_allclose(noted(reply, "score"), expected[69:-1], atol=1e-4)

    between = (expected[69:-1].max() + expected[:69].max()) / 2
    assert expected[69:-1].max() < between
    assert len(run(threshold=between)["choices"][0]["token_ids"]) == 4
    assert run(threshold=between, prompt=True)["choices"][0]["token_ids"] == []
