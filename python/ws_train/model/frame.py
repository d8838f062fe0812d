"""Where a pass's tokens are: their rotary angles and their padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from .spec import Spec


class Frame(NamedTuple):
    """What every layer of a pass shares."""

    # [..., tokens, 1, D / 2], in F32.
    cos: Tensor
    sin: Tensor
    # [batch, all tokens so far]: false for padding. None if there is none.
    real: Tensor | None

    @classmethod
    def at(cls, spec: Spec, positions: Tensor, real: Tensor | None = None) -> "Frame":
        """The frame of tokens at these positions, `[..., tokens]`."""
        angles = positions[..., None, None].float() * torch.tensor(spec.rope_frequencies, device=positions.device)
        return cls(angles.cos() * spec.rope_scale, angles.sin() * spec.rope_scale, real)

    def rotate(self, heads: Tensor) -> Tensor:
        """Applies RoPE to `[..., tokens, heads, D]`, whose pairs are half a head apart."""
        first, second = heads.chunk(2, -1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat(turned, -1).to(heads.dtype)
