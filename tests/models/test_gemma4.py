"""Tiny random checkpoints in Gemma 4's shapes against transformers, from folders and llama.cpp's GGUF."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scoring import EXACT, EXACT_TOLERANCE, assert_close, assert_deterministic, assert_matches, random_prompt
from tokenizers import Tokenizer

from memory.remembering import FACTS, QUESTION, recalled, tell, user
from support import families, run
from support.families import source
from support.llama_cpp import convert_tiny

NAMES = ["gemma4", "gemma4_moe", "gemma4_edge", "gemma4_multimodal", "gemma4_unified"]
CHUNKED = EXACT | {"server.max_step_tokens": 100}
# The heads of full layers, as the released checkpoints state them.
RELEASED = {
    "gemma4": {"global_head_dim": 512, "num_global_key_value_heads": 1},
    "gemma4_edge": {"global_head_dim": 64, "num_global_key_value_heads": None},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder that holds NAME and NAME.gguf."""
    root = tmp_path_factory.mktemp("gemma4")
    convert_tiny([(families.save(source(name), root / name), root / f"{name}.gguf", "default") for name in NAMES])
    return root


def edited(original, folder, change: dict, without: str | None = None):
    """A copy of a folder, with another configuration."""
    path = shutil.copytree(original, folder) / "config.json"
    config = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: value for key, value in config.items() if key != without}))
    return folder


@pytest.mark.parametrize("file", [*NAMES, *(f"{name}.gguf" for name in NAMES)])
def test_prefill_and_decode_match_past_the_window_with_layers_hooked(serve, models, file):
    server, name = serve(models / file, CHUNKED), file.removesuffix(".gguf")
    assert_matches(server, source(name).model, random_prompt(250), generate=20)
    assert server.get("/health")["hooks"]["layers"] == ([1, 5] if name in ["gemma4_edge", "gemma4_multimodal"] else [5])


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_edge"])
def test_the_default_precision_stays_close(serve, models, name):
    assert_close(serve(models / name), source(name).model, random_prompt(200), generate=20)


def test_per_layer_embeddings_stay_close_when_quantised_at_load(serve, models):
    server = serve(models / "gemma4_edge", {"model.quantize": "Q8_0"})
    assert_close(server, source("gemma4_edge").model, random_prompt(200), generate=20)


def test_shared_kv_gives_the_same_bits_in_a_batch_in_small_steps_and_from_the_prefix_cache(serve, models):
    assert_deterministic(serve, models / "gemma4_edge", EXACT)


@pytest.mark.parametrize("name", RELEASED)
def test_the_released_keys_for_heads_match(serve, models, tmp_path, name):
    folder = edited(models / name, tmp_path / name, RELEASED[name], without="per_layer_config")
    assert_matches(serve(folder, EXACT), source(name).model, random_prompt(60))


def test_key_and_value_tensors_of_layers_that_share_kv_are_ignored_in_both_formats(serve, models, tmp_path):
    folder = shutil.copytree(models / "gemma4_edge", tmp_path / "spare")
    tensors = load_file(models / "gemma4_edge" / "model.safetensors")
    for layer in range(4, 8):
        for part in ["k_proj", "v_proj", "k_norm"]:
            like = tensors[f"model.layers.{layer % 2}.self_attn.{part}.weight"]
            tensors[f"model.layers.{layer}.self_attn.{part}.weight"] = torch.ones_like(like)
    save_file(tensors, folder / "model.safetensors")
    convert_tiny([(folder, tmp_path / "spare.gguf", "default")])
    for path in [folder, tmp_path / "spare.gguf"]:
        assert_matches(serve(path, EXACT), source("gemma4_edge").model, random_prompt(60))


def test_a_layer_that_shares_kv_sees_recalled_text_as_virtual_kv(serve, models):
    def logprobs(step_tokens: int, recall: bool):
        steps = {"server.max_concurrency": 7, "server.max_step_tokens": step_tokens}
        server = serve(models / "gemma4_edge", EXACT | steps | {"recall.layers": [5]})
        tell(server, "notes", *FACTS)
        extra = {"memory": {"namespace": "notes", "write": False, "recall": recall}, "trace": True}
        reply = server.chat([user(QUESTION)], extra=extra, max_tokens=6, ignore_eos=True)
        assert not recall or recalled(reply)
        return np.array([step["logprob"] for step in reply["extra"]["trace"]["steps"]])

    whole = logprobs(256, recall=True)
    assert np.abs(logprobs(7, recall=True) - whole).max() < EXACT_TOLERANCE
    assert np.abs(logprobs(256, recall=False) - whole).max() > EXACT_TOLERANCE


def test_a_gguf_splits_text_as_the_tokenizers_library_does(serve, models):
    server = serve(models / "gemma4_edge.gguf")
    tokenizer = Tokenizer.from_file(str(models / "gemma4_edge" / "tokenizer.json"))
    for text in ["the station", " the  station\n\nIn 2048", "Naïve 鰯 🦀", "<|turn>user\nhello<turn|>"]:
        (choice,) = server.complete(text, max_tokens=1, return_token_ids=True)["choices"]
        assert choice["prompt_token_ids"] == tokenizer.encode(text).ids, text


@pytest.mark.parametrize("file", ["gemma4_edge", "gemma4_edge.gguf"])
def test_a_turn_ends_at_its_marker_or_where_a_calls_result_is_due(serve, models, file):
    server, vocabulary = serve(models / file), source("gemma4_edge").vocabulary
    for marker, reason in [("<turn|>", "stop"), ("<|tool_response>", "stop"), ("e", "length")]:
        (choice,) = server.complete("Hello.", max_tokens=2, logit_bias={vocabulary.id(marker): 100})["choices"]
        assert choice["finish_reason"] == reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, '`use_bidirectional_attention` "all"'),
        ({"num_kv_shared_layers": 7}, "no earlier layer of its type"),
        ({"num_kv_shared_layers": 2**63}, "no earlier layer of its type"),
        ({"vocab_size_per_layer_input": 100}, "`vocab_size_per_layer_input` 100"),
        ({"per_layer_config": {"1": {"head_dim": 64}}}, "the same heads in all layers of one type"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "`per_layer_config.1.sliding_window` 8"),
        ({"per_layer_config": {"8": {"head_dim": 64}}}, "a layer's number, below 8"),
        ({"final_logit_softcapping": 0}, "`final_logit_softcapping` should be above 0"),
        ({"enable_moe_block": True}, "`moe_intermediate_size` is missing"),
        ({"attention_k_eq_v": True}, "v_proj.weight` has no place"),
        ({"use_double_wide_mlp": False}, "layers.4.mlp.gate_proj.weight` does not fit"),
    ],
)
def test_a_configuration_that_cannot_be_run_exactly_is_refused(models, tmp_path, change, cause):
    done = run("bench", "--model", edited(models / "gemma4_edge", tmp_path / "bad", change), "--device", "cpu")
    assert done.returncode == 1 and cause in done.stderr, done.stderr
