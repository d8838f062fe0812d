"""A decoder's sizes, from its `config.json`."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

STUDENT_TYPE = "ws_student"
STUDENT_VERSION = 1
FAMILIES = ("gpt_oss", "llama", "qwen2", "phi3")


@dataclass(frozen=True)
class Spec:
    """All that decides a decoder's tensors and arithmetic."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # For each layer: `attention`, `tpa` or `kda`.
    mechanisms: tuple[str, ...]
    # For each layer, how many tokens a query sees; None for all of them.
    windows: tuple[int | None, ...]
    # 0 in a dense model.
    experts: int
    active_experts: int
    # Whether the experts are stored in MXFP4.
    packed: bool
    swiglu_limit: float
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    input_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool
    # TPA's ranks for queries, keys and values, and the width of KDA's convolution.
    ranks: tuple[int, ...]
    taps: int

    @property
    def width(self) -> int:
        """The size of all query heads together."""
        return self.heads * self.head_dim


def read_spec(fields: dict[str, Any], packed: bool) -> Spec:
    """The spec of a teacher or a student. The teacher's class in transformers supplies the defaults."""
    student = fields["model_type"] == STUDENT_TYPE
    family = fields["teacher_model_type" if student else "model_type"]
    if family not in FAMILIES:
        raise ValueError(f"expected the architecture {', '.join(FAMILIES)}, found {family}")
    if student and (version := fields["student_format_version"]) != STUDENT_VERSION:
        raise ValueError(f"expected student_format_version {STUDENT_VERSION}, found {version}")
    foreign = {"model_type", "auto_map", "quantization_config"} | ({"layer_types"} if student else set())
    config = AutoConfig.for_model(family, **{key: copy.deepcopy(fields[key]) for key in fields.keys() - foreign})

    count, routed = config.num_hidden_layers, family == "gpt_oss"
    if student:
        masks, window = fields["layer_types"], fields["sliding_window"]
    else:
        window = None if family == "llama" else config.sliding_window
        masks = config.layer_types if family in ("gpt_oss", "qwen2") else ["sliding_attention"] * count
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(config, head_dim)
    biased = family in ("gpt_oss", "llama") and config.attention_bias
    return Spec(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        mechanisms=tuple(fields["layer_mechanisms"]) if student else ("attention",) * count,
        windows=tuple(window if mask == "sliding_attention" else None for mask in masks),
        experts=config.num_local_experts if routed else 0,
        active_experts=config.num_experts_per_tok if routed else 1,
        packed=packed,
        swiglu_limit=fields.get("swiglu_limit", 7.0),
        norm_eps=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_scale=scale,
        input_bias=biased or family == "qwen2",
        output_bias=biased,
        mlp_bias=family == "llama" and config.mlp_bias,
        tied=config.tie_word_embeddings,
        ranks=tuple(fields[f"tpa_{part}_rank"] for part in "qkv") if student else (),
        taps=fields["linear_conv_kernel_dim"] if student else 0,
    )


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    kind = config.rope_parameters["rope_type"]
    # transformers builds a model on the meta device, where a tensor has no values.
    with torch.device("cpu"):
        if kind == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return tuple(frequencies.tolist()), scale
