"""A Llama forward pass over a cache that has its own keys and logit biases in every layer and KV head."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


@dataclass(frozen=True)
class Cache:
    """Entries as [layer, row, KV head, entry, width]. Keys are already rotated, and biases have a width of 1."""

    keys: Tensor
    values: Tensor
    biases: Tensor

    def __len__(self) -> int:
        return self.keys.shape[3]

    def __add__(self, later: "Cache") -> "Cache":
        return Cache(*(torch.cat(pair, 3) for pair in zip(self.parts(), later.parts(), strict=True)))

    def __getitem__(self, entries: slice) -> "Cache":
        return Cache(*(part[:, :, :, entries] for part in self.parts()))

    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.keys, self.values, self.biases


@dataclass(frozen=True)
class Prompt:
    """Tokens that follow a cache of one row."""

    cache: Cache
    tokens: list[int]
    # The first token's position, which exceeds the cache's length after compaction.
    start: int


def stack(caches: list[Cache]) -> Cache:
    """One row for each cache, padded with entries that get no attention."""
    longest = max(map(len, caches))

    def padded(parts: list[Tensor], fill: float) -> Tensor:
        return torch.cat([torch.constant_pad_nd(part, (0, 0, 0, longest - part.shape[3]), fill) for part in parts], 1)

    return Cache(
        padded([cache.keys for cache in caches], 0),
        padded([cache.values for cache in caches], 0),
        padded([cache.biases for cache in caches], -inf),
    )


def rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary position embeddings."""
    low, high = vectors.chunk(2, -1)
    return vectors * cos + torch.cat([-high, low], -1) * sin


class Llama:
    """Runs the modules of a Hugging Face checkpoint in F32."""

    def __init__(self, name: str, device: str) -> None:
        loaded: Any = AutoModelForCausalLM.from_pretrained(name)
        self.model: Any = loaded.float().to(device).eval()
        self.device = torch.device(device)
        config = self.model.config
        self.kv_heads: int = config.num_key_value_heads
        self.width: int = self.model.model.layers[0].self_attn.head_dim
        nothing = torch.zeros(config.num_hidden_layers, 1, self.kv_heads, 0, self.width, device=device)
        self.empty = Cache(nothing, nothing, nothing[..., :1])

    def tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def forward(
        self, past: Cache, tokens: Tensor, positions: Tensor, segments: Tensor, record: list[Tensor] | None = None
    ) -> tuple[Tensor, Cache]:
        """The logits after each row's last token, and the new entries.

        Inputs are [row, token]. A token sees `past` and its own segment so far. `record` receives each layer's
        attention to `past`, as [row, KV head, query, entry], with the queries of all heads that share the KV head.
        """
        body = self.model.model
        hidden = body.embed_tokens(tokens)
        cos, sin = (part[:, None] for part in body.rotary_emb(hidden, positions))
        rows, count = tokens.shape
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        group = self.model.config.num_attention_heads // self.kv_heads
        mask = torch.where(visible, 0.0, -inf).repeat(1, group, 1)[:, None]
        keys, values = [], []
        for index, layer in enumerate(body.layers):
            block, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                project(normed).view(rows, count, -1, self.width).transpose(1, 2)
                for project in (block.q_proj, block.k_proj, block.v_proj)
            )
            query = rotate(query, cos, sin).reshape(rows, self.kv_heads, -1, self.width) * self.width**-0.5
            key = rotate(key, cos, sin)
            scores = torch.cat([query @ past.keys[index].mT + past.biases[index].mT, query @ key.mT + mask], -1)
            old, new = scores.softmax(-1).tensor_split([len(past)], -1)
            mixed = (old @ past.values[index] + new @ value).view(rows, -1, count, self.width)
            hidden = hidden + block.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            keys.append(key)
            values.append(value)
            if record is not None:
                record.append(old.contiguous())
        stacked = torch.stack(keys)
        added = Cache(stacked, torch.stack(values), torch.zeros_like(stacked[..., :1]))
        return self.model.lm_head(body.norm(hidden[:, -1])), added

    def prefill(self, prompts: list[Prompt]) -> tuple[Tensor, Cache]:
        """The next token's logits and the whole cache, with a row for each prompt."""
        longest = max(len(prompt.tokens) for prompt in prompts)
        padded = self.tensor([[-1] * (longest - len(prompt.tokens)) + prompt.tokens for prompt in prompts])
        real = padded >= 0
        positions = self.tensor([[prompt.start - 1] for prompt in prompts]) + real.cumsum(1)
        past = stack([prompt.cache for prompt in prompts])
        logits, added = self.forward(past, padded.clamp(min=0), positions, real)
        added.biases.masked_fill_(~real[:, None, :, None], -inf)
        return logits, past + added

    def generate(self, prompts: list[Prompt], limit: int, stop: int) -> list[list[int]]:
        """Greedy replies, each filled up with `stop` once it has ended."""
        logits, cache = self.prefill(prompts)
        ends = self.tensor([[prompt.start + len(prompt.tokens)] for prompt in prompts])
        reply = [logits.argmax(-1, keepdim=True)]
        while len(reply) < limit and (reply[-1] != stop).any():
            logits, added = self.forward(cache, reply[-1], ends + len(reply) - 1, torch.zeros_like(ends))
            cache += added
            reply.append(logits.argmax(-1, keepdim=True).masked_fill(reply[-1] == stop, stop))
        return torch.cat(reply, 1).tolist()

    def attention(self, past: Cache, continuations: list[list[int]]) -> Tensor:
        """How separate continuations of an uncompacted cache attend to it, as [layer, 1, KV head, query, entry]."""
        tokens = [token for each in continuations for token in each]
        positions = [len(past) + offset for each in continuations for offset in range(len(each))]
        segments = [index for index, each in enumerate(continuations) for _ in each]
        record: list[Tensor] = []
        self.forward(past, self.tensor([tokens]), self.tensor([positions]), self.tensor([segments]), record)
        return torch.stack(record)
