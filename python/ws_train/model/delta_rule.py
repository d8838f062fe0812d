"""The gated delta rule at the heart of KDA, in forms that agree.

With a state `S` of `[D keys, D values]`, each token does
`S = decay * S; S += key (strength * (value - Sᵀ key))ᵀ; output = Sᵀ query`.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

chunk_kda: Callable[..., tuple[Tensor, Tensor]] | None
try:
    from fla.ops.kda import chunk_kda  # type: ignore[import-not-found, no-redef, unused-ignore]
except ImportError:
    chunk_kda = None

# Tokens between two states, and tokens within those that measure their decay from one point.
CHUNK = 32
BLOCK = 8
# A token that keeps less than exp(-16) of a state keeps nothing that F32 can add to its own write. With this floor,
# half a block's decay and its inverse both stay in F32's range.
MIN_LOG_DECAY = -16.0


class Steps(NamedTuple):
    """Consecutive tokens. All but `strength`, which has no last axis, are `[batch, tokens, heads, D]`."""

    # Scaled to a length of 1 / sqrt(D).
    query: Tensor
    # Scaled to unit length.
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor


def delta_rule(steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the next state, `[batch, heads, D, D]`, by the fastest form at hand."""
    value = steps.value
    if chunk_kda is not None and value.is_cuda and value.dtype != torch.float32 and value.shape[1] > 1:
        return fused(steps, state, chunk_kda)
    with torch.autocast(value.device.type, enabled=False):
        form = recurrent if value.shape[1] == 1 else chunked
        return form(Steps(*(part.float() for part in steps)), state)


def fused(steps: Steps, state: Tensor, kernel: Callable[..., tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """By flash-linear-attention's kernel, which takes its heads in 16 bits and its decays and state in F32."""
    query, key, value = (part.to(steps.value.dtype).contiguous() for part in steps[:3])
    decay = steps.log_decay.clamp(min=MIN_LOG_DECAY)
    return kernel(
        q=query, k=key, v=value, g=decay, beta=steps.strength, scale=1.0, initial_state=state, output_final_state=True
    )


def recurrent(steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token at a time."""
    outputs = []
    for query, key, value, log_decay, strength in zip(*(part.unbind(1) for part in steps), strict=True):
        state = state * log_decay.exp()[..., None]
        error = value - (key[..., None] * state).sum(-2)
        state = state + key[..., None] * (strength[..., None] * error)[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


def chunked(steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
    """All chunks at once. A chunk is an affine map of the state, so only one product for each is sequential."""
    batch, count, heads, size = steps.query.shape

    def in_chunks(part: Tensor) -> Tensor:
        """`[chunks, batch * heads, CHUNK, D]`. A padding token neither decays the state nor writes to it."""
        if count % CHUNK:
            part = F.pad(part, (0, 0, 0, 0, 0, -count % CHUNK))
        return part.reshape(batch, -1, CHUNK, heads, part.shape[-1]).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

    query, key, value = (in_chunks(part) for part in steps[:3])
    strength = in_chunks(steps.strength[..., None])
    elapsed = in_chunks(steps.log_decay.clamp(min=MIN_LOG_DECAY)).cumsum(-2)
    reads, overlaps = _decayed_products(query, key, elapsed)

    # Each token's write depends on the earlier writes of its chunk: a triangular system. Its solution is
    # `own - carried @ state`, for the state at the chunk's start.
    identity = torch.eye(CHUNK, device=key.device).expand_as(overlaps)
    inverse = torch.linalg.solve_triangular(strength * overlaps, identity, upper=False, unitriangular=True)
    inverse, kept = inverse * strength.mT, elapsed.exp()
    own, carried = inverse @ value, inverse @ (key * kept)

    lasting = (key * (elapsed[..., -1:, :] - elapsed).exp()).mT
    slopes, offsets = torch.diag_embed(kept[..., -1, :]) - lasting @ carried, lasting @ own
    states = _scan(slopes, torch.cat([state.flatten(0, 1)[None], offsets]), False)

    output = (query * kept - reads @ carried) @ states[:-1] + reads @ own
    output = output.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)
    return output[:, :count], states[-1].unflatten(0, (batch, heads)).clone()


# Each student's folder has a copy of this file, and so needs a name of its own for the operator.
@torch.library.custom_op(re.sub(r"\W", "_", __name__) + "::scan", mutates_args=())
def _scan(slopes: Tensor, terms: Tensor, transposed: bool) -> Tensor:
    """Solves `sums[i + 1] = terms[i + 1] + slopes[i] @ sums[i]`, or the transposed system, which gives its gradient.

    As one operator it launches one kernel for each chunk in either pass, and `torch.compile` does not unroll it.
    """
    sums = terms.clone(memory_format=torch.contiguous_format)
    rows, factors = sums.unbind(), slopes.unbind()
    if transposed:
        rows, factors = rows[::-1], slopes.mT.unbind()[::-1]
    for factor, earlier, row in zip(factors, rows[:-1], rows[1:], strict=True):
        row.baddbmm_(factor, earlier)
    return sums


def _keep_for_gradients(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _scan_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    slopes, sums = ctx.saved_tensors
    of_terms = _scan(slopes, gradient, True)
    return of_terms[1:] @ sums[:-1].mT, of_terms, None


_scan.register_fake(lambda slopes, terms, transposed: terms.new_empty(terms.shape))
_scan.register_autograd(_scan_gradients, setup_context=_keep_for_gradients)


def _decayed_products(query: Tensor, key: Tensor, elapsed: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's product with the keys up to it, and each key's with those before it: `[..., CHUNK, CHUNK]`.

    The decay between two tokens is split between the two sides, at the middle of the later token's block.
    """
    blocks = elapsed.unflatten(-2, (-1, BLOCK))
    middle = blocks[..., BLOCK // 2 - 1, None, :].detach()
    since = (blocks - middle).exp()
    rows = torch.cat([part.unflatten(-2, (-1, BLOCK)) * since for part in (query, key)], -2)
    # Only keys after the block reach the bound, and they are masked below.
    until = (middle - elapsed[..., None, :, :]).clamp(max=1 - MIN_LOG_DECAY * BLOCK / 2).exp()
    reads, overlaps = (rows @ (key[..., None, :, :] * until).mT).chunk(2, -2)
    return reads.flatten(-3, -2).tril(), overlaps.flatten(-3, -2).tril(-1)
