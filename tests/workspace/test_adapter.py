"""An adapter file, written here from the format in docs/training.md."""

import json
import struct

import numpy as np
import pytest
import torch
from replies import EXACT, cached, generate, ids, logprobs, prompt_of, steps
from safetensors.numpy import save_file
from safetensors.torch import load_file

from support import Server
from support.server import run

LAYERS, NVIRT = [2, 3, 4], 3
PROMPT = prompt_of(70)
UNGATED = {"gate": False}


def fingerprint(folder) -> str:
    """FNV-1a of a dense model's sizes and norms."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    keys = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    data = struct.pack("<7I", *(config[key] for key in [*keys, "head_dim"]), 1)
    norms = ["input_layernorm", "post_attention_layernorm"]
    names = [f"layers.{layer}.{norm}" for layer in range(config["num_hidden_layers"]) for norm in norms]
    for name in [*names, "norm"]:
        data += weights[f"model.{name}.weight"].view(torch.int16).numpy().tobytes()
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{digest:016x}"


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    hooks, hidden, width, probe, slots, slot, rank = len(LAYERS), 64, 64, 8, 2, 12, 4
    shapes = {
        "probes": (hooks, probe, hidden),
        "initial": (slots, slot),
        "query": (probe, slot),
        "update": (2 * slot, probe + slot),
        "update_bias": (2 * slot,),
        "mix": (NVIRT, slots),
        "projector": (1, width, slot),
        "head_scale": (hooks, 2),
        "entry_bias": (hooks, NVIRT, width),
        "logit_bias": (hooks,),
        "delta_in": (hooks, rank, hidden),
        "delta_gate": (hooks, rank, slot),
        "delta_gate_bias": (hooks, rank),
        "delta_out": (hooks, rank, hidden),
        "layer_gate": (hooks,),
    }
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    metadata = {"format": "ws-host-adapter", "version": 1, "layers": ",".join(map(str, LAYERS))}
    metadata |= {"base_name": "the-tiny-llama", "base_fingerprint": fingerprint(tiny_llama)}
    metadata |= {"probe_dim": probe, "slots": slots, "slot_dim": slot, "iterations": 1, "nvirt": NVIRT, "rank": rank}
    path = tmp_path_factory.mktemp("adapter") / "random.safetensors"
    save_file(tensors, path, {key: str(value) for key, value in metadata.items()})
    return path


@pytest.fixture(scope="module")
def adapted(tiny_llama, adapter):
    with Server(tiny_llama, EXACT | {"hooks.adapter": str(adapter)}) as server:
        yield server


@pytest.fixture(scope="module")
def plain(tiny_llama):
    """The reply of a server that has no adapter."""
    with Server(tiny_llama, EXACT) as server:
        return generate(server, PROMPT, 12)


def traced(server, hooks) -> dict:
    return generate(server, PROMPT, 12, extra={"hooks": hooks, "trace": True})


def test_health_shows_the_adapter_and_its_layers(adapted):
    hooks = adapted.get("/health")["hooks"]
    assert (hooks["adapter"], hooks["layers"], hooks["nvirt"]) == ("random.safetensors", LAYERS, NVIRT)
    assert hooks["kv_append"] and hooks["residual_delta"]


@pytest.mark.parametrize(("kv_append", "residual_delta"), [(True, True), (True, False), (False, True)])
def test_each_write_changes_the_reply_and_shows_in_the_trace(adapted, plain, kv_append, residual_delta):
    reply = traced(adapted, UNGATED | {"kv_append": kv_append, "residual_delta": residual_delta})
    assert logprobs(reply) != pytest.approx(logprobs(plain), abs=1e-3)
    for step in steps(reply):
        assert [norm > 0 for norm in step["kv_norms"]] == [kv_append] * len(LAYERS)
        assert [norm > 0 for norm in step["write_norms"]] == [residual_delta] * len(LAYERS)


@pytest.mark.parametrize(
    "hooks", [False, {"kv_append": False, "residual_delta": False}, {"nvirt": 0, "residual_delta": False}], ids=str
)
def test_switched_off_it_leaves_the_plain_model_even_on_a_prefix_that_it_has_run_on(adapted, plain, hooks):
    traced(adapted, UNGATED)
    reply = traced(adapted, hooks)
    assert cached(reply) > 0
    assert ids(reply) == ids(plain) and logprobs(reply) == pytest.approx(logprobs(plain), abs=1e-4)


@pytest.mark.parametrize(("asked", "made"), [(1, 1), (NVIRT + 5, NVIRT)])
def test_synthesised_entries_persist_and_grow_by_nvirt(adapted, asked, made):
    counts = [step["synthesised_entries"] for step in steps(traced(adapted, UNGATED | {"nvirt": asked}))]
    assert np.diff(counts).tolist() == [made] * 11


@pytest.mark.parametrize(
    ("key", "value", "most"), [("virt_kv_max_tokens_per_layer", 64, 64), ("virt_kv_ttl_steps", 5, 6 * NVIRT)]
)
def test_retention_bounds_the_entries(serve, tiny_llama, adapter, key, value, most):
    server = serve(tiny_llama, {"hooks.adapter": str(adapter), f"retention.{key}": value})
    reply = generate(server, PROMPT, 60, extra={"hooks": UNGATED, "trace": True})
    counts = [step["synthesised_entries"] for step in steps(reply)]
    assert counts[-1] > 0 and most // 2 < max(counts) <= most


def refusal(model, adapter, data, *flags) -> str:
    flags = ["--model", model, "--data", data, "--set", f"hooks.adapter={adapter}", *flags]
    done = run("serve", "--port", 0, "--device", "cpu", *flags)
    assert done.returncode == 1
    return done.stderr


def test_it_is_refused_on_another_model(tiny_qwen2, adapter, tmp_path):
    assert "another base model, the-tiny-llama" in refusal(tiny_qwen2, adapter, tmp_path)


def test_other_hooked_layers_are_refused(tiny_llama, adapter, tmp_path):
    assert f"the adapter's layers {LAYERS}" in refusal(tiny_llama, adapter, tmp_path, "--set", "hooks.layers=[1]")


def test_it_is_refused_on_the_student_of_its_model(tiny_llama, adapter, tmp_path):
    assert run("student", "init", "--teacher", tiny_llama, "--out", tmp_path / "student").returncode == 0
    assert "another base model, the-tiny-llama" in refusal(tmp_path / "student", adapter, tmp_path)
