"""Cuts a stream of tokens into batches. A batch depends only on its number and the seed."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..events import Refusal
from ..rng import Rng


class Batch(NamedTuple):
    """`[passages, tokens]`, and the successor of each."""

    inputs: Tensor
    targets: Tensor


@lru_cache(maxsize=1)
def _order(count: int, seed: int) -> list[int]:
    return Rng(seed).permutation(count)


class Stream:
    """Documents, one after another."""

    def __init__(self, path: Path, lead: int) -> None:
        try:
            self.tokens = np.fromfile(path, "<u4")
        except OSError as cause:
            raise Refusal(f"cannot read {path}: {cause.strerror}") from cause
        # A model parks attention on its first token and gives it an outsized residual, so a passage does not start
        # with one from the middle of a text.
        self.lead = lead

    def batch(self, length: int, chosen: list[int], device: torch.device) -> Batch:
        """Some of the stream's passages of this length."""
        passages = np.stack([self.tokens[index * length : (index + 1) * length] for index in chosen])
        targets = torch.from_numpy(passages.astype(np.int64)).to(device)
        return Batch(torch.nn.functional.pad(targets[:, :-1], (1, 0), value=self.lead), targets)

    def shuffled(self, length: int, seed: int, turns: range) -> list[int]:
        """Part of an endless order, in which each round holds every passage once."""
        count = len(self.tokens) // length
        return [_order(count, seed ^ (turn // count) << 32)[turn % count] for turn in turns]

    def spread(self, length: int, tokens: int) -> list[int]:
        """Evenly spaced passages that hold at most `tokens`, but at least one."""
        count = len(self.tokens) // length
        wanted = min(max(tokens // length, 1), count)
        return [index * count // wanted for index in range(wanted)]
