"""A loss on logits, a block of tokens at a time. All at once, gpt-oss's logits would take 0.8 MB a token."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Logits in a block, on a GPU and on the CPU.
GPU_BLOCK = 1 << 27
CPU_BLOCK = 1 << 23
# About how many F32 copies of a block a loss and its gradient hold at once.
COPIES = 12


def block_tokens(vocab_size: int, on_gpu: bool) -> int:
    """The most tokens in a block."""
    return max(1, (GPU_BLOCK if on_gpu else CPU_BLOCK) // vocab_size)


def block_bytes(tokens: int, vocab_size: int, on_gpu: bool) -> int:
    """About how much memory `in_blocks` takes."""
    return 4 * COPIES * vocab_size * min(tokens, block_tokens(vocab_size, on_gpu))


def in_blocks(
    output: Tensor, vocab_size: int, judge: Callable[[Tensor, slice], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The sum of a loss over blocks of `[tokens, hidden]`, and the blocks' scores joined.

    `judge` gives the loss and the scores of some rows. A block's gradient is taken at once, so that its logits are
    freed, and the sum is made to pass those gradients on to `output`.
    """
    # Blocks of one size share their compiled code.
    size = math.ceil(len(output) / math.ceil(len(output) / block_tokens(vocab_size, output.is_cuda)))
    losses, scores, gradients = [], [], []
    for start in range(0, len(output), size):
        rows = slice(start, start + size)
        block = output[rows].detach().requires_grad_(output.requires_grad)
        loss, found = judge(block, rows)
        if output.requires_grad:
            gradients.append(torch.autograd.grad(loss, block)[0])
        losses.append(loss.detach())
        scores.append(found.detach())
    total = torch.stack(losses).sum()
    if output.requires_grad:
        carrier = (output.float() * torch.cat(gradients)).sum()
        total = total + (carrier - carrier.detach())
    return total, torch.cat(scores)
