"""Kimi delta attention: a short convolution, the gated delta rule, and a gated norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache
from .delta_rule import Steps, delta_rule
from .frame import Frame
from .norm import RMSNorm
from .spec import Spec

# Added to a query's or key's sum of squares before it is scaled to unit length.
UNIT_EPS = 1e-6


def _unit(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


class ForgetGate(nn.Module):
    """The logarithm of the share of each row of the state that a token keeps."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.f_a_proj = nn.Linear(spec.hidden_size, spec.head_dim, bias=False)
        self.f_b_proj = nn.Linear(spec.head_dim, spec.width, bias=False)
        self.dt_bias = nn.Parameter(torch.zeros(spec.width))
        self.A_log = nn.Parameter(torch.zeros(1, 1, spec.heads, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        steps = F.softplus(self.f_b_proj(self.f_a_proj(hidden)).float() + self.dt_bias)
        return -self.A_log.float().exp() * torch.unflatten(steps, -1, (self.A_log.shape[2], -1))


class Kda(nn.Module):
    """Its tensors have the names of transformers' `KimiLinearDeltaAttention`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden, width = spec.hidden_size, spec.width
        self.heads, self.head_dim = spec.heads, spec.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias=False) for _ in range(3))
        self.conv1d = nn.Conv1d(3 * width, 3 * width, spec.taps, groups=3 * width, bias=False)
        self.forget_gate = ForgetGate(spec)
        self.b_proj = nn.Linear(hidden, spec.heads, bias=False)
        self.g_a_proj = nn.Linear(hidden, spec.head_dim, bias=False)
        self.g_b_proj = nn.Linear(spec.head_dim, width, bias=False)
        self.o_norm = RMSNorm(spec.head_dim, spec.norm_eps)
        self.o_proj = nn.Linear(width, hidden, bias=False)

    def mix(self, hidden: Tensor, frame: Frame, cache: LayerCache | None = None) -> Tensor:
        """What `o_proj` reads: `[batch, tokens, heads, D]`."""
        batch, count, _ = hidden.shape
        if frame.real is not None:
            # Padding before a text then leaves the state and the convolution's inputs at zero.
            hidden = hidden * frame.real[:, -count:, None]
        inputs = torch.cat([self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)], -1)
        if cache is not None and cache.memory:
            state, earlier = cache.memory
        else:
            state = hidden.new_zeros(batch, self.heads, self.head_dim, self.head_dim, dtype=torch.float32)
            earlier = inputs.new_zeros(batch, self.conv1d.weight.shape[-1] - 1, inputs.shape[-1])
        inputs = torch.cat([earlier, inputs], 1)
        query, key, value = F.silu(self._convolve(inputs, count)).unflatten(-1, (3, self.heads, -1)).unbind(2)

        strength = self.b_proj(hidden).float().sigmoid()
        steps = Steps(_unit(query) * self.head_dim**-0.5, _unit(key), value, self.forget_gate(hidden), strength)
        output, state = delta_rule(steps, state)
        if cache is not None:
            cache.memory = (state, inputs[:, count:].clone())
        gate = self.g_b_proj(self.g_a_proj(hidden)).sigmoid().unflatten(-1, (self.heads, -1))
        mixed: Tensor = (self.o_norm(output) * gate).to(hidden.dtype)
        return mixed

    def _convolve(self, inputs: Tensor, count: int) -> Tensor:
        """A sum of shifted copies, which keeps the channels last where `conv1d` would transpose them twice."""
        taps = self.conv1d.weight[:, 0].T.contiguous().to(inputs.dtype)
        total = inputs[:, :count] * taps[0]
        for shift in range(1, len(taps)):
            total = total + inputs[:, shift : shift + count] * taps[shift]
        return total

    def forward(self, hidden: Tensor, frame: Frame, cache: LayerCache | None = None) -> Tensor:
        output: Tensor = self.o_proj(self.mix(hidden, frame, cache).flatten(2))
        return output
