"""`ws-host direction`, against the residuals of transformers."""

import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import run
from support.server import eventually

LAYER = 2
POSITIVE = ["what a fine day", "all is well here", "the sun is out"]
NEGATIVE = ["it rains again", "nothing works today"]


def fit(model, folder, out, positive, negative, *flags):
    for name, texts in {"positive": positive, "negative": negative}.items():
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    files = ["--positive", folder / "positive", "--negative", folder / "negative", "--out", out]
    exact = ["--device", "cpu", "--set", "model.precision=f32"]
    return run("direction", "--model", model, "--layers", LAYER, *exact, *files, *flags)


@torch.inference_mode()
def residuals(folder, texts) -> np.ndarray:
    """After attention, at each text's last token."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).float(), AutoTokenizer.from_pretrained(folder)
    seen = []
    norm = model.model.layers[LAYER].post_attention_layernorm
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1].numpy()))
    for text in texts:
        model(tokenizer(text, return_tensors="pt").input_ids)
    return np.stack(seen)


def test_a_direction_is_the_difference_of_means_and_a_running_server_steers_by_it(tiny_llama, serve, tmp_path):
    server = serve(tiny_llama, {"hooks.layers": [LAYER]})
    out = server.guests_dir / "steer.assets/mood"
    done = fit(tiny_llama, tmp_path, out, POSITIVE, NEGATIVE)
    assert done.returncode == 0, done.stderr
    (layer,) = json.loads(out.read_text())["layers"]
    expected = residuals(tiny_llama, POSITIVE).mean(0) - residuals(tiny_llama, NEGATIVE).mean(0)
    assert np.linalg.norm(layer["vector"] - expected) < 1e-3 * np.linalg.norm(expected)

    def logprobs(scale):
        extra = {"controller": {"name": "steer", "options": {"asset": "mood", "scale": scale}}}
        reply = server.post("/v1/completions", prompt="today", max_tokens=4, temperature=0, logprobs=0, extra=extra)
        return reply.is_success and reply.json()["choices"][0]["logprobs"]["token_logprobs"]

    assert eventually(lambda: logprobs(1), "the asset to load") != logprobs(0)


def test_a_probe_separates_the_residuals_that_it_was_fitted_to(tiny_llama, tmp_path):
    done = fit(tiny_llama, tmp_path, tmp_path / "probe.json", POSITIVE, NEGATIVE, "--probe")
    assert done.returncode == 0, done.stderr
    (layer,) = json.loads((tmp_path / "probe.json").read_text())["layers"]
    scores = residuals(tiny_llama, POSITIVE + NEGATIVE) @ layer["vector"] + layer["bias"]
    assert (scores > 0).tolist() == [True] * len(POSITIVE) + [False] * len(NEGATIVE)


def test_files_that_do_not_differ_give_no_asset(tiny_llama, tmp_path):
    done = fit(tiny_llama, tmp_path, tmp_path / "out.json", POSITIVE[:1], POSITIVE[:1])
    assert done.returncode == 1 and "the same residuals at layer 2" in done.stderr
    assert not (tmp_path / "out.json").exists()
