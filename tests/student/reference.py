"""A student in PyTorch: its teacher's class from transformers, with every layer's attention replaced."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from folders import tensors_of
from torch import nn
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention


class Tpa(nn.Module):
    """The plain formula: Q, K and V are materialised, then rotated, and the sink is one more column of scores."""

    def __init__(self, config, attention: nn.Module, window: int | None):
        super().__init__()
        self.heads, self.head_dim, self.window = config.num_attention_heads, config.head_dim, window
        for part in "qkv":
            rank = getattr(config, f"tpa_{part}_rank")
            self.add_module(f"W_A_{part}", nn.Linear(config.hidden_size, self.heads * rank, bias=False))
            self.add_module(f"W_B_{part}", nn.Linear(config.hidden_size, rank * self.head_dim, bias=False))
        self.o_proj, self.sinks = attention.o_proj, getattr(attention, "sinks", None)
        self.rotate = sys.modules[type(attention).__module__].apply_rotary_pos_emb

    def product(self, part: str, inputs: torch.Tensor) -> torch.Tensor:
        """[batch, head, token, dimension]."""
        over_heads = self.get_submodule(f"W_A_{part}")(inputs).unflatten(-1, (self.heads, -1))
        over_dims = self.get_submodule(f"W_B_{part}")(inputs).unflatten(-1, (-1, self.head_dim))
        return (over_heads @ over_dims / over_heads.shape[-1]).transpose(1, 2)

    def forward(self, hidden_states, position_embeddings, **_):
        query, key, value = (self.product(part, hidden_states) for part in "qkv")
        query, key = self.rotate(query, key, *position_embeddings)
        count = hidden_states.shape[1]
        age = torch.arange(count)[:, None] - torch.arange(count)
        hidden = (age < 0) | (age >= (self.window or count))
        scores = (query @ key.mT / self.head_dim**0.5).masked_fill(hidden, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
        mixed = scores.softmax(-1)[..., :count] @ value
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class Kda(KimiLinearDeltaAttention):
    """transformers' own layer, called as a decoder layer calls its attention."""

    def __init__(self, config):
        sizes = SimpleNamespace(
            hidden_size=config.hidden_size,
            linear_num_heads=config.num_attention_heads,
            linear_head_dim=config.head_dim,
            linear_conv_kernel_dim=config.linear_conv_kernel_dim,
            hidden_act="silu",
            rms_norm_eps=config.rms_norm_eps,
            layer_types=["linear_attention"],
        )
        super().__init__(sizes, 0)

    def forward(self, hidden_states, **_):
        return super().forward(hidden_states), None


def load_student(folder: Path, **changes) -> transformers.PreTrainedModel:
    """In F32. Every tensor must have a place and every place a tensor. `changes` override config.json."""
    fields = json.loads((folder / "config.json").read_text()) | changes
    assert (fields.pop("model_type"), fields["student_format_version"]) == ("ws_student", 1)
    fields = {key: value for key, value in fields.items() if key not in ("auto_map", "quantization_config")}
    # TPA makes its own mask, so the teacher's class need not know the schedule.
    masks, window = fields.pop("layer_types"), fields.pop("sliding_window")
    config = transformers.AutoConfig.for_model(fields["teacher_model_type"], **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for layer, mechanism, mask in zip(model.model.layers, fields["layer_mechanisms"], masks, strict=True):
        if mechanism == "tpa":
            layer.self_attn = Tpa(config, layer.self_attn, window if mask == "sliding_attention" else None)
        else:
            layer.self_attn = Kda(config)

    tensors = tensors_of(folder)
    if config.tie_word_embeddings:
        assert "lm_head.weight" not in tensors
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model.load_state_dict(tensors, strict=True)
    return model.eval().requires_grad_(False)
