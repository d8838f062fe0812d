"""Frozen experts that stay in MXFP4: blocks of 32 four-bit codes that share a power of two."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@cache
def _pairs(device: torch.device) -> Tensor:
    """For each scale and then each byte, its two weights in BF16, low bits first, as one 32-bit word."""
    values = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], device=device)
    scales = torch.arange(-127, 129, device=device).float().exp2()[:, None, None]
    pairs = scales * torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    return pairs.bfloat16().view(torch.int32).flatten()


def dequantize(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From `[..., rows, cols / 32, 16]` and `[..., rows, cols / 32]` to `[..., rows, cols]`. BF16 holds it exactly."""
    places = (blocks + 256 * scales.int()[..., None]).flatten()
    return _pairs(blocks.device).index_select(0, places).view(torch.bfloat16).view(*scales.shape[:-1], -1).to(dtype)


def grouped_product(rows: Tensor, counts: list[int], matrices: Tensor) -> Tensor:
    """Multiplies the first `counts[0]` rows by the first of `[experts, inputs, outputs]`, and so on."""
    return torch.cat([own @ matrix for own, matrix in zip(rows.split(counts), matrices.unbind(), strict=True)])


class PackedProduct(torch.autograd.Function):
    """`grouped_product` with MXFP4 matrices. The backward pass unpacks them again, so that no copy outlives a layer."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], blocks: Tensor, scales: Tensor) -> Tensor:
        ctx.counts, ctx.packed = counts, (blocks, scales)
        return grouped_product(rows, counts, dequantize(blocks, scales, rows.dtype).mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        blocks, scales = ctx.packed
        return grouped_product(gradient, ctx.counts, dequantize(blocks, scales, gradient.dtype)), None, None, None
