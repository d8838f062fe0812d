"""Sparse autoencoders give the features that their own libraries give. `write_saes.py` made the fixtures."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hooked import noted, scored

from models.scoring import EXACT, EXACT_TOLERANCE
from support import Server

FIXTURES = Path(__file__).parent / "fixtures" / "saes"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TOKENS = EXPECTED["tokens"]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("guests") / "features.assets")
    shutil.copytree(folder / "dl-standard", folder / "code")
    torch.save({"encoder.weight": MakesAFolder(folder.parent / "ran")}, folder / "code" / "ae.pt")
    for name, file in [("dl-standard", "ae.pt"), ("lens-standard", "sae_weights.safetensors")]:
        cut = shutil.copytree(folder / name, folder / f"cut-{name}") / file
        cut.write_bytes(cut.read_bytes()[:-999])
    older = {"activation_fn": "topk", "activation_fn_kwargs": {"k": 2}, "hook_name": "transformer.h.2"}
    (shutil.copytree(folder / "lens-standard", folder / "older") / "cfg.json").write_text(json.dumps(older))
    return folder


@pytest.fixture(scope="module")
def server(tiny_llama, assets):
    with Server(tiny_llama, EXACT, guests=[assets], env={"RUST_BACKTRACE": "1"}) as server:
        yield server


def features(asset, **options) -> dict:
    return {"name": "features", "options": {"asset": asset} | options}


def assert_same(found, expected):
    assert [index for index, _ in found] == [index for index, _ in expected]
    assert [value for _, value in found] == pytest.approx([value for _, value in expected], abs=5e-4)


@pytest.mark.parametrize("name", EXPECTED["features"])
def test_features_equal_the_librarys_encode(server, name):
    expected = EXPECTED["features"][name]
    extra = {"controller": features(name, top=48, prompt=True), "trace": True}
    (of_prompt,) = noted(server.complete(TOKENS, max_tokens=1, extra=extra), "prompt-features")
    for found, row in zip(of_prompt, expected, strict=True):
        assert_same(found, row)

    # The last token is now written, and so read by a pass of its own.
    extra = {"controller": features(name, top=2), "trace": True}
    reply = server.complete(TOKENS[:-1], max_tokens=2, logit_bias={TOKENS[-1]: 100}, extra=extra)
    for found, row in zip(noted(reply, "features"), expected[-2:], strict=True):
        assert_same(found, row[:2])


@pytest.mark.parametrize("name", EXPECTED["clamped"])
def test_a_clamp_equals_decoding_the_changed_features(server, name):
    expected = EXPECTED["clamped"][name]
    ((_, found),) = scored(server, TOKENS, features(name, clamp=expected["clamp"], prompt=True))
    np.testing.assert_allclose(found, expected["logprobs"], atol=EXACT_TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", ["lens-topk", "dl-top-k", "sparsify/layers.3.mlp"])
def test_silencing_features_that_miss_the_top_k_changes_nothing(server, name):
    silent = set(range(48)) - {index for row in EXPECTED["features"][name] for index, _ in row}
    assert len(silent) > 10
    ((_, found),) = scored(server, TOKENS, features(name, clamp=dict.fromkeys(silent, 0), prompt=True))
    np.testing.assert_allclose(found, scored(server, TOKENS, [])[0][1], atol=1e-5)


def test_a_long_prompts_note_keeps_its_last_tokens(server):
    extra = {"controller": features("lens-standard", top=64, prompt=True), "trace": True}
    reply = server.complete(TOKENS * 250, max_tokens=1, extra=extra)
    (rows,) = noted(reply, "prompt-features")
    assert (noted(reply, "prompt-features-from"), len(rows)) == ([2000 - 256], 256)
    assert_same(rows[-1], noted(reply, "features")[0])


def test_an_older_config_with_a_hook_of_another_model_loads_where_it_is_told(server):
    def run(**options):
        extra = {"controller": features("older", top=48, **options), "trace": True}
        return server.post("/v1/completions", prompt=TOKENS, max_tokens=1, extra=extra)

    assert "give `layer` and `site`" in run().json()["error"]["message"]
    (found,) = noted(run(layer=2, site="resid_post").json(), "features")
    assert_same(found, EXPECTED["features"]["lens-standard"][-1][:2])


@pytest.mark.parametrize(
    ("controller", "cause"),
    [
        (features("lens-gated"), "gated"),
        (features("code"), "ae.pt"),
        (features("cut-dl-standard"), "ae.pt"),
        (features("cut-lens-standard"), "sae_weights.safetensors"),
        (features("nothing"), "nothing"),
        (features("../features.assets/dl-standard"), "name"),
        (features("lens-standard", clamp={"48": 1}), "below 48"),
        (features("lens-layer-norm", clamp={"1": 1}), "normalis"),
    ],
)
def test_what_cannot_be_used_is_refused_and_no_pickle_is_run(server, assets, controller, cause):
    response = server.post("/v1/completions", prompt=TOKENS, extra={"controller": controller})
    assert response.status_code in (400, 422)
    assert cause in response.json()["error"]["message"]
    assert str(server.guests_dir) not in response.text and "\\n" not in response.text
    assert not (assets.parent / "ran").exists()


def test_one_of_another_width_is_refused(serve, tiny_gpt_oss, assets):
    extra = {"controller": features("lens-standard")}
    message = serve(tiny_gpt_oss, guests=[assets]).post("/v1/completions", prompt=TOKENS, extra=extra).text
    assert "64" in message and "96" in message
