"""The hooked pass: the steps of several replies at once, each behind its cached prompt."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.attention import Attention
from ..model.frame import Frame
from ..network import Network
from .attention import Entries, Span, attend
from .corpus import Corpus
from .job import Hooks
from .sampler import Window
from .workspace import Workspace


class Outcome(NamedTuple):
    """What a hooked pass gives."""

    # [steps, H]: what the head reads.
    output: Tensor
    # The mean squared size of the unclipped deltas, as a share of their residuals'.
    delta_size: Tensor
    # The mean size of their gates.
    openness: Tensor


def _span(window: Window, corpus: Corpus, nvirt: int) -> Span:
    makers = [index for index, gate in enumerate(window.gates) if gate.open for _ in range(nvirt)]
    past = window.sequence.nodes[: window.positions.start]
    return Span(corpus.indices(past), len(window.gates), corpus.indices(makers))


def run(network: Network, corpus: Corpus, hooks: Hooks, workspace: Workspace, windows: list[Window]) -> Outcome:
    """The slots come from the unhooked pass's residuals."""
    spec, indices, limit = network.spec, corpus.indices, hooks.max_write_ratio
    seen = [corpus.residuals[indices(corpus.steps(window.sequence, window.positions))] for window in windows]
    slots, spans = workspace.slots(seen, hooks.iterations), [_span(own, corpus, hooks.nvirt) for own in windows]
    steps = [pair for window in windows for pair in zip(window.positions, window.gates, strict=True)]
    frame, strengths = Frame.at(spec, indices([at for at, _ in steps])), indices([gate.open for _, gate in steps])

    # A shut step's entries would have a bias of minus infinity, so they are left out.
    open_slots = slots[strengths.bool()]
    made = [(at - gate.age, math.log1p(gate.copies)) for at, gate in steps if gate.open for _ in range(hooks.nvirt)]
    entry_frame, offsets = Frame.at(spec, indices([at for at, _ in made])), slots.new_tensor([own for _, own in made])

    residual = network.model.embed(indices([own.sequence.tokens[at] for own in windows for at in own.positions]))
    sizes, openness = [], []
    for index, layer in enumerate(network.model.each_layer()):
        attention, hook, entries = layer.self_attn, hooks.layers.index(index) if index in hooks.layers else None, None
        assert isinstance(attention, Attention)
        if hook is not None and made and attention.window is None:
            keys, values = workspace.entries(hook, open_slots).unbind(1)
            entries = Entries(torch.stack([entry_frame.rotate(keys), values], 1), offsets + workspace.logit_bias[hook])
        query, key, value = attention.project(layer.input_layernorm(residual), frame)
        mixed = attend(attention, query, torch.stack([key, value], 1), corpus.cache[index], spans, entries)
        residual = residual + attention.o_proj(mixed)
        if hook is not None:
            gates = workspace.delta_gates(hook, slots)
            delta = workspace.delta(hook, gates * strengths[:, None], residual)
            size = delta.square().sum(1, keepdim=True) / residual.square().sum(1, keepdim=True)
            residual = residual + delta * limit * size.clamp(min=limit**2).rsqrt()
            sizes.append(size)
            openness.append(gates.abs())
        residual, _ = layer.feed_forward(residual)
    return Outcome(network.model.norm(residual), torch.cat(sizes).mean(), torch.cat(openness).mean())
