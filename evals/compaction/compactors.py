"""Shrinks a text's cache, in all layers and KV heads at once.

`attention` is [layer, 1, KV head, reference query, entry]: the share of each query's whole attention that an entry of
the text gets. Its rows sum to less than 1, so a query counts in the fits as far as it looks at the text.
"""

from math import exp

import torch
from biased_llama import Cache
from torch import Tensor

# A weight of 0 would waste its entry, and a huge one would capture queries unlike the reference ones.
MIN_WEIGHT, MAX_WEIGHT = exp(-3), exp(5)
DESCENT_STEPS = 200
TINY = 1e-20


def most_attended(attention: Tensor, count: int) -> Tensor:
    """The entries with the highest root mean square attention, as [layer, 1, KV head, count, 1]."""
    return attention.square().sum(-2).topk(count).indices[..., None]


def select(text: Cache, kept: Tensor) -> Cache:
    """The given entries of each head."""
    return Cache(*(part.take_along_dim(kept, -2) for part in text.parts()))


def normal_equations(design: Tensor, residual: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Both sides for the change that best explains `residual`. The ridge is relative to the mean eigenvalue."""
    gram = (design.mT @ design).double()
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += ridge * diagonal.mean(-1, keepdim=True) + TINY
    return gram, (design.mT @ residual).double()


def fit_weights(shares: Tensor, mass: Tensor, ridge: float) -> Tensor:
    """Bounded positive weights with `shares @ weights` near `mass`, by accelerated projected gradient descent."""
    gram, target = normal_equations(shares, mass - shares.sum(-1, keepdim=True), ridge)
    # No element is negative, so the diagonal matrix of row sums dominates `gram` and gives safe step sizes.
    rates = 1 / gram.sum(-1, keepdim=True)
    change = ahead = torch.zeros_like(target)
    for step in range(DESCENT_STEPS):
        previous = change
        change = (ahead + rates * (target - gram @ ahead)).clamp(MIN_WEIGHT - 1, MAX_WEIGHT - 1)
        ahead = change + step / (step + 3) * (change - previous)
    return (1 + change).float()


def evict(text: Cache, attention: Tensor, count: int) -> Cache:
    """Keeps the most attended entries as they are."""
    return select(text, most_attended(attention, count))


def match(text: Cache, attention: Tensor, count: int, ridge: float) -> Cache:
    """Keeps the most attended keys, with biases fitted to the text's attention mass and values to its output."""
    kept = most_attended(attention, count)
    small = select(text, kept)
    shares, mass = attention.take_along_dim(kept.mT, -1), attention.sum(-1, keepdim=True)
    weights = fit_weights(shares, mass, ridge)
    biased = shares * weights.mT
    design = biased / (biased.sum(-1, keepdim=True) + TINY) * mass
    residual = attention @ text.values - design @ small.values
    change = torch.linalg.solve(*normal_equations(design, residual, ridge))
    return Cache(small.keys, small.values + change.float(), weights.log())
