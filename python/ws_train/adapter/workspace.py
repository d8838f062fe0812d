"""The workspace's arithmetic on batches, in F32. `docs/training.md` gives each tensor's shape and role."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

EPSILON = 1e-6
# Backpropagation is truncated after this many slot updates, to bound the graph's depth.
BPTT_STEPS = 24


def _normalised(rows: Tensor) -> Tensor:
    return F.rms_norm(rows, rows.shape[-1:], eps=EPSILON)


@dataclass(frozen=True)
class Workspace:
    """The tensors of an adapter file."""

    probes: Tensor
    initial: Tensor
    query: Tensor
    update: Tensor
    update_bias: Tensor
    mix: Tensor
    projector: Tensor
    head_scale: Tensor
    entry_bias: Tensor
    logit_bias: Tensor
    delta_in: Tensor
    delta_gate: Tensor
    delta_gate_bias: Tensor
    delta_out: Tensor
    layer_gate: Tensor

    def slots(self, spans: list[Tensor], iterations: int) -> Tensor:
        """`[steps, S, D]`: the slots before each step of each span, from its residuals, `[steps, hooks, H]`."""
        candidates = torch.einsum("tblh,lph->tblp", _normalised(pad_sequence(spans)), self.probes)
        history = [self.initial.expand(len(spans), -1, -1)]
        for step, seen in enumerate(candidates.unbind()[:-1], 1):
            slots = history[-1].detach() if step % BPTT_STEPS == 0 else history[-1]
            for _ in range(iterations):
                slots = self._iterate(slots, seen)
            history.append(slots)
        return torch.cat([own[: len(span)] for own, span in zip(torch.stack(history, 1), spans, strict=True)])

    def _iterate(self, slots: Tensor, candidates: Tensor) -> Tensor:
        """One round of slot attention on `[spans, hooks, P]`. The softmax runs over slots."""
        states = _normalised(slots + self.initial)
        shares = (F.linear(states, self.query) @ candidates.mT * len(self.query) ** -0.5).softmax(1)
        blends = shares / (shares.sum(2, keepdim=True) + EPSILON) @ candidates
        share, target = F.linear(torch.cat([blends, states], 2), self.update, self.update_bias).chunk(2, 2)
        return slots + share.sigmoid() * (target.tanh() - slots)

    def entries(self, hook: int, slots: Tensor) -> Tensor:
        """`[steps * nvirt, 2, KV heads, head size]`: a hook's keys before RoPE, and its values."""
        heads = self.head_scale.shape[1]
        projected = F.linear(self.mix @ slots, self.projector[hook % len(self.projector)]).unflatten(-1, (heads, -1))
        entries: Tensor = projected * self.head_scale[hook, :, None] + self.entry_bias[hook].unflatten(-1, (heads, -1))
        return torch.unflatten(entries.flatten(0, 1), 1, (2, -1))

    def delta_gates(self, hook: int, slots: Tensor) -> Tensor:
        """`[steps, R]`: how open each rank of a hook's delta is."""
        gates = F.linear(slots.mean(1), self.delta_gate[hook], self.delta_gate_bias[hook]).sigmoid()
        return gates * self.layer_gate[hook]

    def delta(self, hook: int, gates: Tensor, residual: Tensor) -> Tensor:
        """`[steps, H]`, unclipped."""
        return F.linear(residual, self.delta_in[hook]) * gates @ self.delta_out[hook]
