"""Measures whether recalled text still answers questions once Attention Matching has compacted its K,V."""

import argparse
import json
import random
import re
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from math import ceil, sqrt
from pathlib import Path
from typing import Any

import torch
from biased_llama import Cache, Llama, Prompt
from compactors import evict, match
from torch import Tensor
from transformers import AutoTokenizer

SYSTEM = "You are an office assistant. Answer in one short sentence."
NAMES = [
    *("Marta", "Omar", "Priya", "Jonas", "Elena", "Kenji", "Sofia", "Tariq"),
    *("Ingrid", "Diego", "Chloe", "Victor", "Amara", "Felix", "Nadia", "Hugo"),
]
ATTRIBUTES = ["locker code", "badge number", "phone extension", "parking permit number"]
# The years near the notes' date are left out, so that echoing the date is never right.
VALUES = range(2100, 10_000)
FACT_COUNTS = [1, 8]
REPEAT = "Repeat the text above word for word."
GENERIC_QUESTIONS = [
    "What is one thing that you were told?",
    "Can you give me a detail from the notes?",
    "Who is this about, and what number is given?",
    "Is this right? {fact}",
]
REPLY_TOKENS = 32
ITEMS_PER_BATCH = 10
LOGIT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Item:
    """Facts, and a question about one of them."""

    facts: list[str]
    question: str
    value: str


@dataclass(frozen=True)
class Trial:
    """One item in one arm."""

    arm: str
    item: Item
    prompt: Prompt
    # The text's entries in each layer and KV head.
    entries: int
    # The time that compaction took, in the arms that have it.
    seconds: float | None = None


def draw(generator: random.Random, count: int) -> Item:
    """An item with facts about `count` different people."""
    subjects = [f"{generator.choice(ATTRIBUTES)} of {name}" for name in generator.sample(NAMES, count)]
    values, asked = generator.sample(VALUES, count), generator.randrange(count)
    facts = [f"The {subject} is {value}." for subject, value in zip(subjects, values, strict=True)]
    return Item(facts, f"What is the {subjects[asked]}?", str(values[asked]))


def recalled(facts: list[str]) -> str:
    """The facts as memory words them."""
    older = "".join(f'Older note (2026-03-05, user): "{fact}"\n' for fact in facts[:-1])
    return f"{older}Context (2026-03-05, user):\n{facts[-1]}\n\n"


class Experiment:
    """Builds each arm's prompt, and gets the replies."""

    def __init__(self, model: str, device: str, ridge: float) -> None:
        self.llama = Llama(model, device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self.match = partial(match, ridge=ridge)

    def split(self, text: str, question: str, reply: str = "") -> tuple[list[int], list[int], list[int]]:
        """The tokens before, of and after the text. The chat is tokenised whole, as a server would do it."""
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text + question}]
        chat = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        encoded = self.tokenizer(chat + reply, add_special_tokens=False, return_offsets_mapping=True)
        tokens, start = encoded["input_ids"], chat.index(text + question)
        first, last = (sum(at < edge for at, _ in encoded["offset_mapping"]) for edge in (start, start + len(text)))
        return tokens[:first], tokens[first:last], tokens[last:]

    def encode(self, tokens: list[int]) -> Cache:
        return self.llama.prefill([Prompt(self.llama.empty, tokens, 0)])[1]

    def references(self, cache: Cache, facts: list[str]) -> Tensor:
        """The attention to `cache` while the model is made to repeat the text, and then each fact alone."""
        text = recalled(facts)
        exchanges = [(REPEAT, text.strip())]
        exchanges += [(question.format(fact=fact), fact) for question in GENERIC_QUESTIONS for fact in facts]
        end = self.tokenizer.eos_token
        return self.llama.attention(cache, [self.split(text, ask, reply + end)[2] for ask, reply in exchanges])

    def clock(self) -> float:
        """The time once the device is idle."""
        if self.llama.device.type == "cuda":
            torch.cuda.synchronize(self.llama.device)
        return time.perf_counter()

    def check(self, item: Item) -> float:
        """Exits unless matching that keeps every entry gives the logits of transformers' own forward pass."""
        before, text, after = self.split(recalled(item.facts), item.question)
        cache = self.encode(before + text)
        whole = self.match(cache[len(before) :], self.references(cache, item.facts)[..., len(before) :], len(text))
        # The second row is longer in both parts, so that the check covers padding.
        prompts = [Prompt(cache[: len(before)] + whole, after, len(cache)), Prompt(cache + whole, after * 2, 0)]
        expected = self.llama.model(self.llama.tensor([before + text + after])).logits[0, -1]
        error = float((self.llama.prefill(prompts)[0][0] - expected).abs().max())
        if not error < LOGIT_TOLERANCE:
            raise SystemExit(f"keeping every entry changed a logit by {error:.3g}")
        return error

    def trials(self, item: Item) -> list[Trial]:
        """The item in every arm."""
        before, text, after = self.split(recalled(item.facts), item.question)
        cache = self.encode(before + text)
        prefix, full = cache[: len(before)], cache[len(before) :]
        trials = [
            Trial("Full text", item, Prompt(cache, after, len(cache)), len(full)),
            Trial("No text", item, Prompt(prefix, after, len(prefix)), 0),
        ]
        start = self.clock()
        attention = self.references(cache, item.facts)[..., len(before) :]
        gathering = self.clock() - start
        for name, divisor in (("Attention matching", 2), ("Attention matching", 4), ("Eviction", 4)):
            start, count = self.clock(), ceil(len(full) / divisor)
            small = evict(full, attention, count) if name == "Eviction" else self.match(full, attention, count)
            seconds = gathering + self.clock() - start
            trials.append(
                Trial(f"{name}, 1/{divisor}", item, Prompt(prefix + small, after, len(cache)), count, seconds)
            )
        return trials

    def run(self, items: list[Item]) -> list[dict[str, Any]]:
        """A record of every item's reply in every arm."""
        trials = [trial for item in items for trial in self.trials(item)]
        tokens = self.llama.generate([trial.prompt for trial in trials], REPLY_TOKENS, self.tokenizer.eos_token_id)
        replies = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [
            {"arm": trial.arm, "entries": trial.entries, "seconds": trial.seconds, **vars(trial.item)}
            | {"reply": reply, "right": re.findall(r"\d+", reply)[:1] == [trial.item.value]}
            for trial, reply in zip(trials, replies, strict=True)
        ]


def wilson(right: int, total: int) -> str:
    """The share in percent, with its 95% Wilson interval."""
    z = 1.96
    centre = (right + z * z / 2) / (total + z * z)
    radius = z * sqrt(right * (total - right) / total + z * z / 4) / (total + z * z)
    return f"{right / total:.0%} [{max(centre - radius, 0) * 100:.0f}, {(centre + radius) * 100:.0f}]"


def report(records: list[dict[str, Any]]) -> None:
    """Prints the table."""
    groups = defaultdict(list)
    for record in records:
        groups[len(record["facts"]), record["arm"]].append(record)
    print("| Facts | Arm | Right | Accuracy | KV entries | Seconds a text |\n|---|---|---|---|---|---|")
    for (count, arm), group in groups.items():
        right, total = sum(record["right"] for record in group), len(group)
        entries = statistics.fmean(record["entries"] for record in group)
        times = [record["seconds"] for record in group if record["seconds"] is not None]
        seconds = f"{statistics.median(times):.3f}" if times else ""
        print(f"| {count} | {arm} | {right}/{total} | {wilson(right, total)} | {entries:.1f} | {seconds} |")


def main() -> None:
    """Checks the forward pass, and runs every arm on both kinds of item."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-n", type=int, default=40, help="items of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ridge", type=float, default=1.0, help="the fits' pull towards plain eviction")
    parser.add_argument("--replies", type=Path, help="also write every item and reply to this JSONL file")
    args = parser.parse_args()
    if args.n < 1 or args.ridge <= 0:
        parser.error("-n and --ridge must be positive")

    torch.set_grad_enabled(False)
    experiment = Experiment(args.model, args.device, args.ridge)
    error = experiment.check(draw(random.Random(args.seed), 1))
    records = []
    for count in FACT_COUNTS:
        generator = random.Random(f"{args.seed} {count}")
        items = [draw(generator, count) for _ in range(args.n)]
        for first in range(0, args.n, ITEMS_PER_BATCH):
            records += experiment.run(items[first : first + ITEMS_PER_BATCH])
    print(f"{args.model} on {args.device}, seed {args.seed}, ridge {args.ridge:g}; 95% Wilson intervals")
    print(f"Keeping every entry changes a logit by at most {error:.1e}\n")
    report(records)
    if args.replies:
        args.replies.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
