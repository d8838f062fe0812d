"""Attention of a span of tokens over its cached past, itself, and synthesised entries."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.attention import Attention


class Span(NamedTuple):
    """Consecutive tokens of one sequence. A batch's tokens and entries are in the order of its spans."""

    # The cache's rows for all the tokens before these.
    past: Tensor
    length: int
    # For each entry, the token of this span that first sees it.
    entries: Tensor


class Entries(NamedTuple):
    """Keys after RoPE and values, `[entries, 2, KV heads, D]`, and what is added to each entry's scores."""

    rows: Tensor
    biases: Tensor


def attend(
    layer: Attention, query: Tensor, own: Tensor, cache: Tensor, spans: list[Span], entries: Entries | None
) -> Tensor:
    """From `[tokens, heads, D]` to `[tokens, heads * D]`. `own` and `cache` are `[rows, 2, KV heads, D]`."""
    lengths, counts = [span.length for span in spans], [len(span.entries) for span in spans]
    made: list[Entries | None] = [None] * len(spans)
    if entries is not None:
        made = list(map(Entries, entries.rows.split(counts), entries.biases.split(counts)))
    parts = zip(query.split(lengths), own.split(lengths), spans, made, strict=True)
    return torch.cat([_attend_span(layer, cache, *part) for part in parts])


def _attend_span(
    layer: Attention, cache: Tensor, query: Tensor, own: Tensor, span: Span, entries: Entries | None
) -> Tensor:
    rows = torch.cat([cache[span.past[-layer.window :] if layer.window else span.past], own])
    tokens = torch.arange(span.length, device=own.device)[:, None]
    age = tokens + (len(rows) - span.length) - torch.arange(len(rows), device=own.device)
    bias = torch.where((age >= 0) & (age < (layer.window or len(rows))), 0.0, -torch.inf)
    if entries is not None:
        rows = torch.cat([rows, entries.rows.to(rows.dtype)])
        bias = torch.cat([bias, torch.where(span.entries <= tokens, entries.biases, -torch.inf)], 1)
    key, value = rows.unbind(1)
    # [KV heads, the query heads of each, tokens, rows].
    scores = torch.einsum("tgmd,rgd->gmtr", query.unflatten(1, (key.shape[1], -1)), key).float()
    scores = scores * layer.head_dim**-0.5 + bias
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(*scores.shape[:2], 1, 1)
        scores = torch.cat([scores, sinks.expand(-1, -1, span.length, 1)], -1)
    shares = F.softmax(scores, -1)[..., : len(rows)].to(value.dtype)
    return torch.einsum("gmtr,rgd->tgmd", shares, value).flatten(1)
