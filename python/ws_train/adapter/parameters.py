"""The trainable parameters, their initial values and their scales.

Adam moves every number at about the same speed, while a real model's residuals have a few dimensions that dwarf the
rest, and its keys and values differ in size from head to head. So each tensor is a variable of about unit size, times
a fixed scale measured on the unhooked pass.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.spec import Spec
from ..rng import Rng
from .corpus import Corpus
from .job import Hooks, Settings

# Keys learn more slowly in the rotary pairs that turn by over a radian in this many steps. An entry then scores about
# the same when it is old as when it was trained.
HORIZON = 256.0
# A key's change is amplified by the softmax, and a value's is diluted by it.
KEY_SPEED = 0.5
VALUE_SPEED = 1.5
MIN_SCALE = 1e-6


class Parameter(NamedTuple):
    """A tensor of the adapter is `variable * scale`."""

    variable: Tensor
    scale: Tensor | float
    rate: float


def _column_sizes(rows: Tensor) -> Tensor:
    """The root mean square over the first axis, a few rows at a time."""
    squares = torch.stack([part.double().square().sum(0) for part in torch.split(rows, 1024)]).sum(0)
    return (squares / len(rows)).sqrt().float().clamp(min=MIN_SCALE)


def initial(spec: Spec, hooks: Hooks, settings: Settings, corpus: Corpus, rng: Rng) -> dict[str, Parameter]:
    """An adapter that changes almost nothing: its delta is zero, and its entries are far down in every softmax."""
    count, hidden, size, device = len(hooks.layers), spec.hidden_size, spec.head_dim, corpus.cache.device
    probe, slots, slot, rank, heads = hooks.probe_dim, hooks.slots, hooks.slot_dim, settings.rank, 2 * spec.kv_heads
    # [hooks, 1, H]: `read` equalises a residual's dimensions, and `median` is the size of its middle one.
    sizes = _column_sizes(corpus.residuals)[:, None]
    median, whole = sizes.sort().values[..., hidden // 2, None], sizes.square().mean(-1, keepdim=True).sqrt()
    read = 1 / (sizes.maximum(median) * hidden**0.5)
    # [hooks, 2 KV heads]: the size of real keys and values.
    head = torch.stack([_column_sizes(corpus.cache[at]).square().mean(-1).sqrt().flatten() for at in hooks.layers])
    # How fast each dimension of an entry learns.
    turns = torch.tensor(spec.rope_frequencies, device=device).repeat(heads) * HORIZON
    speed = torch.cat([KEY_SPEED / turns.clamp(min=1).sqrt(), torch.full_like(turns, VALUE_SPEED)])

    def drawn(rate: float, shape: list[int], mean: float, deviation: float, scale: Tensor | float) -> Parameter:
        uniform = torch.tensor([rng.uniform(24) for _ in range(math.prod(shape))], device=device).view(shape)
        return Parameter((mean + (uniform - 0.5) * deviation * 12**0.5).requires_grad_(), scale, rate)

    slow, entry, delta = settings.slot_rate, settings.entry_rate, settings.delta_rate
    projectors, entry_scale = 1 if settings.shared_projector else count, head.repeat_interleave(size, 1) * speed
    return {
        "probes": drawn(slow, [count, probe, hidden], 0, 1, read * whole),
        "initial": drawn(slow, [slots, slot], 0, 0.5, 1),
        "query": drawn(slow, [probe, slot], 0, 1, slot**-0.5),
        "update": drawn(slow, [2 * slot, probe + slot], 0, 1, (probe + slot) ** -0.5),
        "update_bias": drawn(slow, [2 * slot], 0, 0, 4),
        "mix": drawn(entry, [hooks.nvirt, slots], 0, 2, (4 * slots) ** -0.5),
        "projector": drawn(entry, [projectors, heads * size, slot], 0, 0.5, speed[:, None] * 2 / slot),
        "head_scale": drawn(entry, [count, heads], 5, 0, 0.2 * head),
        "entry_bias": drawn(entry, [count, hooks.nvirt, heads * size], 0, 0.3, entry_scale[:, None]),
        "logit_bias": drawn(entry, [count], settings.logit_bias, 0, 1),
        "delta_in": drawn(delta, [count, rank, hidden], 0, 2, 0.5 * read),
        "delta_gate": drawn(delta, [count, rank, slot], 0, 1, slot**-0.5),
        "delta_gate_bias": drawn(delta, [count, rank], 0, 0, 1),
        "delta_out": drawn(delta, [count, rank, hidden], 0, 0, 0.15 * median),
        "layer_gate": drawn(delta, [count], 2, 0, 0.5),
    }
