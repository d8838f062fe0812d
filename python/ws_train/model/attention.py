"""The softmax layers: a teacher's attention, and tensor product attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache
from .frame import Frame
from .spec import Spec

# Queries that share one mask. A window's cost then grows with the length, and not with its square.
QUERY_BLOCK = 1024
# The fused kernels want a head size that is a multiple of this.
ALIGNMENT = 8


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, window: int | None, real: Tensor | None
) -> Tensor:
    """Causal attention on `[batch, tokens, heads, D]`. The queries belong to the last of the keys' tokens."""
    count, size, past = query.shape[1], query.shape[-1], key.shape[1] - query.shape[1]
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if past == 0 and real is None and (window is None or window >= count):
        return _softmax(query, key, value, sinks, None)[..., :size].transpose(1, 2)
    blocks = []
    for start in range(past, past + count, QUERY_BLOCK):
        end = min(start + QUERY_BLOCK, past + count)
        first = max(0, start - window + 1) if window else 0
        age = torch.arange(start, end, device=key.device)[:, None] - torch.arange(first, end, device=key.device)
        seen = (age >= 0) & (age < (window or end))
        if real is not None:
            # A padding token sees itself, so that no softmax is empty.
            seen = seen & (real[:, -key.shape[2] :][:, None, None, first:end] | (age == 0))
        own = query[:, :, start - past : end - past]
        blocks.append(_softmax(own, key[:, :, first:end], value[:, :, first:end], sinks, seen))
    return torch.cat(blocks, 2)[..., :size].transpose(1, 2)


def _softmax(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, seen: Tensor | None) -> Tensor:
    """On `[batch, heads, tokens, D]`, and causal if `seen` is None. The result may have more than `D` columns."""
    scale = query.shape[-1] ** -0.5
    if sinks is None:
        return F.scaled_dot_product_attention(query, key, value, seen, is_causal=seen is None, scale=scale)
    # The fused kernels know no sinks. So a sink is one more key, before the first and with a value of zero, that
    # every query meets in a new dimension. A dummy query beside it keeps the causal mask square.
    query = F.pad(F.pad(query, (0, 1), value=1.0), (0, ALIGNMENT - 1, 1, 0))
    sink = F.pad((sinks / scale)[:, None, None], (key.shape[-1], ALIGNMENT - 1)).to(key.dtype)
    key = torch.cat([sink.expand(len(key), -1, -1, -1), F.pad(key, (0, ALIGNMENT))], 2)
    value = F.pad(value, (0, ALIGNMENT, 1, 0))
    seen = None if seen is None else F.pad(seen, (1, 0, 1, 0), value=True)
    return F.scaled_dot_product_attention(query, key, value, seen, is_causal=seen is None, scale=scale)[:, :, 1:]


class SoftmaxLayer(nn.Module):
    """What both layers have."""

    def __init__(self, spec: Spec, window: int | None) -> None:
        super().__init__()
        self.heads, self.head_dim, self.window = spec.heads, spec.head_dim, window
        self.o_proj = nn.Linear(spec.width, spec.hidden_size, bias=spec.output_bias)
        self.sinks = nn.Parameter(torch.zeros(spec.heads)) if spec.family == "gpt_oss" else None


class Attention(SoftmaxLayer):
    """A teacher's grouped-query attention. It is run on whole passages, and so has no cache."""

    def __init__(self, spec: Spec, window: int | None) -> None:
        super().__init__(spec, window)
        self.sizes = [spec.width, *[spec.kv_heads * spec.head_dim] * 2]
        self.qkv_proj = nn.Linear(spec.hidden_size, sum(self.sizes), bias=spec.input_bias)

    def project(self, hidden: Tensor, frame: Frame) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, after RoPE: `[..., tokens, heads or KV heads, D]`."""
        query, key, value = (
            part.unflatten(-1, (-1, self.head_dim)) for part in self.qkv_proj(hidden).split(self.sizes, -1)
        )
        return frame.rotate(query), frame.rotate(key), value

    def mix(self, hidden: Tensor, frame: Frame) -> Tensor:
        """What `o_proj` reads: `[batch, tokens, heads, D]`."""
        query, key, value = self.project(hidden, frame)
        key, value = (part.repeat_interleave(self.heads // part.shape[2], 2) for part in (key, value))
        return attend(query, key, value, self.sinks, self.window, frame.real)

    def forward(self, hidden: Tensor, frame: Frame, cache: None = None) -> Tensor:
        output: Tensor = self.o_proj(self.mix(hidden, frame).flatten(2))
        return output


class Tpa(SoftmaxLayer):
    """Tensor product attention: each token's heads are `A B / rank`, and only those factors are cached."""

    def __init__(self, spec: Spec, window: int | None) -> None:
        super().__init__(spec, window)
        for part, rank in zip("qkv", spec.ranks, strict=True):
            self.add_module(f"W_A_{part}", nn.Linear(spec.hidden_size, spec.heads * rank, bias=False))
            self.add_module(f"W_B_{part}", nn.Linear(spec.hidden_size, rank * spec.head_dim, bias=False))

    def _factors(self, part: str, hidden: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        """`[batch, tokens, heads, rank]` and `[batch, tokens, rank, D]`."""
        over_heads = getattr(self, f"W_A_{part}")(hidden).unflatten(-1, (self.heads, -1))
        over_dims = getattr(self, f"W_B_{part}")(hidden).unflatten(-1, (-1, self.head_dim))
        return over_heads / over_heads.shape[-1], over_dims if part == "v" else frame.rotate(over_dims)

    def forward(self, hidden: Tensor, frame: Frame, cache: LayerCache | None = None) -> Tensor:
        query = torch.matmul(*self._factors("q", hidden, frame))
        factors: tuple[Tensor, ...] = (*self._factors("k", hidden, frame), *self._factors("v", hidden, frame))
        if cache is not None:
            if cache.memory:
                factors = tuple(torch.cat(pair, 1) for pair in zip(cache.memory, factors, strict=True))
            cache.memory = tuple(part[:, -self.window :].clone() for part in factors) if self.window else factors
        mixed = attend(query, factors[0] @ factors[1], factors[2] @ factors[3], self.sinks, self.window, frame.real)
        output: Tensor = self.o_proj(mixed.flatten(2))
        return output
