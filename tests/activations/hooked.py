"""Reading and editing a transformers model with forward hooks, and asking the server for the same."""

from contextlib import ExitStack, contextmanager

import numpy as np
import safetensors.numpy
import torch

from models.scoring import token_id

SITES = ["attn_out", "resid_mid", "mlp_out", "resid_post"]


@contextmanager
def hooked(model, layer: int, site: str, visit):
    """Replaces the `[position, hidden]` activations at one place by what `visit` makes of them."""
    block, entering = model.model.layers[layer], []

    def after(_module, _inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        # No module's output is resid_mid, so that site is reached through what attention adds.
        base = entering[-1] if site == "resid_mid" else 0
        edited = (visit(first[0] + base) - base)[None]
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    module = {"mlp_out": block.mlp, "resid_post": block}.get(site, block.self_attn)
    with (
        block.input_layernorm.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0][0])),
        module.register_forward_hook(after),
    ):
        yield


@torch.inference_mode()
def logprobs_under(model, tokens: list[int], *edits) -> np.ndarray:
    """Of each token after the first, under edits that are `(layer, site, visit)`."""
    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(hooked(model, *edit))
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


def reference_at(model, tokens: list[int], layer: int, site: str, *edits) -> np.ndarray:
    seen = []
    logprobs_under(model, tokens, *edits, (layer, site, lambda x: seen.append(x.clone()) or x))
    return seen[0].numpy()


def only_at(positions, change):
    """An edit that leaves the other positions alone."""

    def visit(x):
        edited = x.clone()
        edited[positions] = change(x[positions])
        return edited

    return visit


def assert_near(found, expected):
    """Within a part in 2,000 of each row's largest value: some models have a few huge ones."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    assert (np.abs(found - expected) / np.abs(expected).max(-1, keepdims=True)).max() < 5e-4


def fetch(server, input, layers, **fields) -> dict[str, np.ndarray]:
    response = server.http.post("/v1/activations", json={"input": input, "layers": layers} | fields)
    assert response.status_code == 200, response.text
    return safetensors.numpy.load(response.content)


def steer(**options) -> dict:
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in options.items()}
    return {"name": "steer", "options": plain}


def scored(server, prompt: list[int], controller, generate: int = 0, **fields) -> list[tuple[list[int], list[float]]]:
    """For each choice: the prompt and that many sampled tokens, and the logprob of each after the first."""
    fields |= {"return_tokens_as_token_ids": True, "ignore_eos": True, "extra": {"controller": controller}}
    reply = server.complete(prompt, echo=True, logprobs=0, max_tokens=generate, temperature=1, seed=1, **fields)
    logprobs = [choice["logprobs"] for choice in reply["choices"]]
    return [([token_id(name) for name in it["tokens"]], it["token_logprobs"][1:]) for it in logprobs]


def noted(reply, key: str) -> list:
    return [note["value"] for note in reply["extra"]["trace"]["notes"] if note["key"] == key]
