"""Moves weights between transformers and GGUF with the `gguf` package, independently of the reader under test."""

from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from .tiny import EXPERTS, Tiny

ARCHITECTURES = {"gpt_oss": "gpt-oss", "llama": "llama", "qwen2": "qwen2", "phi3": "phi3"}
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _views(model) -> Iterator[tuple[str, tuple[int, ...], np.ndarray]]:
    """Each GGUF tensor's name and shape, and a writable view of the model's weights in GGUF's element order."""
    family = model.config.model_type
    names = _NAMES | {"post_attention_layernorm": "post_attention_norm" if family == "gpt_oss" else "ffn_norm"}
    for source, weight in model.named_parameters():
        view, name = weight.detach().numpy(), source
        for old, new in names.items():
            name = name.replace(old, new)
        if source.endswith(EXPERTS):
            view = view.swapaxes(1, 2)
        if "gate_up_exps" in name:
            for half, rows in [("gate", view[:, 0::2]), ("up", view[:, 1::2])]:
                yield name.replace("gate_up", half), rows.shape, rows
        elif family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # [head, half, pair, input] to [head, pair, half, input], so that adjacent rows rotate together.
            yield name, view.shape, view.reshape(-1, 2, model.config.head_dim // 2, view.shape[1]).swapaxes(1, 2)
        else:
            yield name, view.shape, view


def _describe(out: gguf.GGUFWriter, config):
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    if config.model_type != "phi3":  # Early Phi-3 files leave the base out.
        out.add_rope_freq_base(float(rope["rope_theta"]))
    if config.model_type == "gpt_oss":
        out.add_key_length(config.head_dim)
        out.add_value_length(config.head_dim)
        out.add_sliding_window(config.sliding_window)
        out.add_expert_count(config.num_local_experts)
        out.add_expert_used_count(config.num_experts_per_tok)
        out.add_expert_feed_forward_length(config.intermediate_size)
        out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        out.add_rope_scaling_factor(rope["factor"])
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def finish(out: gguf.GGUFWriter):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write(tiny: Tiny, path: Path, kind: Kind = Kind.F32, edit: Callable[[gguf.GGUFWriter], None] | None = None) -> Path:
    """Experts are MXFP4, other matrices `kind`, and vectors and routers F32. `edit` may change the file last."""
    out = gguf.GGUFWriter(path, ARCHITECTURES[tiny.model.config.model_type])
    _describe(out, tiny.model.config)
    tiny.vocabulary.add_to(out)
    for name, shape, view in _views(tiny.model):
        is_matrix = len(shape) > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name
        stored = Kind.F32 if not is_matrix else Kind.MXFP4 if "_exps" in name else kind
        out.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(view).reshape(shape), stored), raw_dtype=stored)
    if edit:
        edit(out)
    finish(out)
    return path


def load_into(model: torch.nn.Module, path: Path):
    """Overwrites the model's weights with the file's, dequantised, and returns the model."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, _, view in _views(model):
        tensor = tensors.pop(name)
        view[...] = gguf.quants.dequantize(tensor.data, tensor.tensor_type).reshape(view.shape)
    assert not tensors, f"the reference has no place for {list(tensors)}"
    return model
