"""Starts a student's mixers from its teacher's attention weights, scaled on a sample of the training text."""

import torch
from torch import Tensor

from ..model.attention import Attention, Tpa
from ..model.frame import Frame
from ..model.kda import Kda
from ..model.spec import Spec
from ..network import Network
from ..world import World

CALIBRATION_TOKENS = 8192
# The share of the inputs' mean square that is added to their covariance, which may be singular.
RIDGE = 1e-3
LEAST_SIZE = 1e-6
# The root mean squares of KDA's queries, keys and values before SiLU. Small values stay in its nearly linear part.
KDA_SIZES = (1.0, 1.0, 0.5)
# What is left of the convolution's random taps for earlier tokens.
EARLIER_TAPS = 0.2


def is_untrained(student: Network) -> bool:
    """Whether it is as `student init` made it, with every gain of KDA's norms at 1."""
    norms = [module.o_norm.weight for module in student.modules() if isinstance(module, Kda)]
    return bool(norms) and all(bool((gains == 1).all()) for gains in norms)


def fits_whole(student: Spec) -> bool:
    """Whether TPA's ranks can hold every head of the teacher's attention."""
    return student.heads <= student.ranks[0] and student.kv_heads <= min(student.ranks[1:])


@torch.no_grad()
def transplant(teacher: Network, student: Network, tokens: Tensor, world: World) -> None:
    """Overwrites the frozen student's mixers. `tokens` is `[passages, tokens]`."""
    residual, frame = teacher.model.embed(tokens), teacher.model.frame(tokens.shape[1])
    for own, theirs in zip(student.model.each_layer(), teacher.model.each_layer(), strict=True):
        attention, hidden = theirs.self_attn, theirs.input_layernorm(residual)
        assert isinstance(attention, Attention)
        mixed, constant = attention.mix(hidden, frame), _constant(hidden)
        projections = _projections(attention, constant)
        if isinstance(own.self_attn, Tpa):
            _into_tpa(own.self_attn, attention, projections, constant, mixed)
        elif isinstance(own.self_attn, Kda):
            _into_kda(own.self_attn, attention, projections, hidden, frame, mixed)
        # Devices may round differently, and every process must start from the same student.
        for parameter in own.self_attn.parameters():
            world.broadcast(parameter)
        residual, _ = theirs.feed_forward(residual + attention.o_proj(mixed.flatten(2)))


def _constant(hidden: Tensor) -> Tensor:
    """The row whose product with a layer's input is closest to 1. A residual has a large mean, so it comes close."""
    rows = hidden.flatten(0, 1).double()
    covariance = rows.T @ rows / len(rows)
    covariance += RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance), device=rows.device)
    row: Tensor = torch.linalg.solve(covariance, rows.mean(0)).float()
    return row


def _projections(attention: Attention, constant: Tensor) -> list[Tensor]:
    """Queries, keys and values, each `[its heads, D, hidden]`. The student has no biases, so they join the weights."""
    weight = attention.qkv_proj.weight.float()
    if attention.qkv_proj.bias is not None:
        weight = weight + attention.qkv_proj.bias[:, None] * constant
    return [part.unflatten(0, (-1, attention.head_dim)) for part in torch.split(weight, attention.sizes)]


def _into_tpa(tpa: Tpa, attention: Attention, projections: list[Tensor], constant: Tensor, mixed: Tensor) -> None:
    """Makes each rank's `B` one of the teacher's heads, and `A` a constant that picks it.

    If the ranks cannot hold every head, they hold those that write most to the residual, by whole groups of heads that
    share keys and values. The other heads stay as they were.
    """
    heads, group = tpa.heads, tpa.heads // len(projections[1])
    over_heads = [tpa.get_parameter(f"W_A_{part}.weight").unflatten(0, (heads, -1)) for part in "qkv"]
    over_dims = [tpa.get_parameter(f"W_B_{part}.weight").unflatten(0, (-1, tpa.head_dim)) for part in "qkv"]
    reach = attention.o_proj.weight.float().square().sum(0).view(heads, -1)
    written = (mixed.float().square().mean((0, 1)) * reach).sum(-1)
    groups = written.view(-1, group).sum(-1).argsort(descending=True).tolist()[: min(map(len, over_dims[1:]))]
    kept = [shared * group + member for shared in groups for member in range(group)][: len(over_dims[0])]
    for slot, head in enumerate(kept):
        places = [(slot, head), *[(slot // group, head // group)] * 2]
        for picks, rows, source, (rank, theirs) in zip(over_heads, over_dims, projections, places, strict=True):
            picks[head] = 0
            picks[head, rank] = constant * len(rows)
            rows[rank] = source[theirs]


def _into_kda(
    kda: Kda, attention: Attention, projections: list[Tensor], hidden: Tensor, frame: Frame, mixed: Tensor
) -> None:
    """Copies the four projections, and makes the convolution pass on mostly the newest token."""
    for linear, source, size in zip((kda.q_proj, kda.k_proj, kda.v_proj), projections, KDA_SIZES, strict=True):
        found = torch.einsum("btc,hdc->bthd", hidden.float(), source).square().mean((0, 1, 3)).sqrt()
        scaled = source * (size / found.clamp(min=LEAST_SIZE))[:, None, None]
        linear.weight.copy_(scaled.repeat_interleave(kda.heads // len(source), 0).flatten(0, 1))
    kda.conv1d.weight.mul_(EARLIER_TAPS)[..., -1] = 1
    # KDA's norm gives every head one size, so each head's part of the output projection is refitted.
    own = kda.mix(hidden, frame).float()
    scales = (own * mixed).sum((0, 1, 3)) / own.square().sum((0, 1, 3)).clamp(min=LEAST_SIZE)
    kda.o_proj.weight.copy_(attention.o_proj.weight * scales.repeat_interleave(kda.head_dim))
