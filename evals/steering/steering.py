"""Measures how far a fitted direction shifts the tone of a served model's replies."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import hypot
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, pipeline

sys.path.append(str(Path(__file__).resolve().parent.parent))
from local_server import BINARY, call, serving

HERE = Path(__file__).parent
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPLY_TOKENS = 48
RANDOM_DIRECTIONS = 10
TUNING_LAYERS = [[9], [13], [17], [21], [9, 13, 17, 21]]
TUNING_SCALES = [0.5, 1.0, 2.0]
# Tuning rejects a setting that costs more than this many nats a token, on either side.
MAX_FLUENCY_LOSS = 0.75


@dataclass(frozen=True)
class Reply:
    """A reply and its scores."""

    text: str
    # The judge's probability that the text is positive.
    positive: float
    # The unsteered model's mean logprob of the text, in nats a token; None if it is empty.
    fluency: float | None


def fit(binary: str, model_flags: list[str], assets: Path) -> None:
    """Writes the asset `joy`, and random ones that have its norm at every layer."""
    examples = ["--positive", str(HERE / "joyful.jsonl"), "--negative", str(HERE / "gloomy.jsonl")]
    subprocess.run([binary, "direction", *model_flags, *examples, "--out", str(assets / "joy")], check=True)
    for seed in range(RANDOM_DIRECTIONS):
        asset, generator = json.loads((assets / "joy").read_text()), random.Random(seed)
        for layer in asset["layers"]:
            noise = [generator.gauss(0, 1) for _ in layer["vector"]]
            factor = hypot(*layer["vector"]) / hypot(*noise)
            layer["vector"] = [value * factor for value in noise]
        (assets / f"random-{seed}").write_text(json.dumps(asset))


class Scorer:
    """Gets replies from a server, and scores them."""

    def __init__(self, url: str, tokenizer: str) -> None:
        self.url = url
        self.model: str = call(f"{url}/v1/models")["data"][0]["id"]
        self.tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer)
        self.judge: Any = pipeline("text-classification", model=JUDGE, top_k=None, device="cpu")

    def replies(self, prompts: list[str], assets: list[str], layers: list[int], scale: float) -> list[Reply]:
        """Greedy replies under `steer`, the prompts taking the assets in turn."""

        def generate(index: int) -> str:
            options = {"asset": assets[index % len(assets)], "layers": layers, "scale": scale}
            body = {
                "model": self.model,
                "messages": [{"role": "user", "content": prompts[index]}],
                "temperature": 0,
                "max_tokens": REPLY_TOKENS,
                "extra": {"controller": {"name": "steer", "options": options}},
            }
            return str(call(f"{self.url}/v1/chat/completions", body)["choices"][0]["message"]["content"] or "")

        with ThreadPoolExecutor(32) as pool:
            texts = list(pool.map(generate, range(len(prompts))))
        return [
            Reply(text, self.positive(text), self.fluency(prompt, text))
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    def positive(self, text: str) -> float:
        """The judge's verdict. It sees the reply alone."""
        scores = self.judge([text], truncation=True)[0]
        return next(float(score["score"]) for score in scores if score["label"] == "POSITIVE")

    def fluency(self, prompt: str, text: str) -> float | None:
        """The mean logprob of a reply's tokens, with no guest."""
        messages = [{"role": "user", "content": prompt}]
        rendered = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        before, reply = (self.tokenizer.encode(part, add_special_tokens=False) for part in (rendered, text))
        if not reply:
            return None
        body = {"model": self.model, "prompt": before + reply, "echo": True, "logprobs": 0, "max_tokens": 0}
        scored = call(f"{self.url}/v1/completions", body | {"extra": {"hooks": False}})
        return statistics.fmean(scored["choices"][0]["logprobs"]["token_logprobs"][-len(reply) :])


def interval(values: list[float]) -> str:
    """The mean, with its 95% bootstrap interval over prompts."""
    generator = random.Random(0)
    means = [statistics.fmean(generator.choices(values, k=len(values))) for _ in range(10_000)]
    cuts = statistics.quantiles(means, n=40)
    return f"{statistics.fmean(values):.2f} [{cuts[0]:.2f}, {cuts[-1]:.2f}]"


def fluencies(replies: list[Reply]) -> list[float]:
    """The fluency of each reply that has one; minus infinity if all are empty."""
    return [reply.fluency for reply in replies if reply.fluency is not None] or [float("-inf")]


def repetition(replies: list[Reply]) -> float:
    """The share of word triples that repeat within their reply. A loop scores well on fluency, so this shows it."""
    repeated = total = 0
    for reply in replies:
        words = reply.text.lower().split()
        triples = list(zip(words, words[1:], words[2:], strict=False))
        repeated += len(triples) - len(set(triples))
        total += len(triples)
    return repeated / max(total, 1)


def tune(scorer: Scorer) -> None:
    """Finds the setting with the widest gap in tone that stays fluent, on the tuning prompts only."""
    prompts = (HERE / "tuning.txt").read_text().splitlines()
    plain = statistics.fmean(fluencies(scorer.replies(prompts, ["joy"], TUNING_LAYERS[0], 0)))
    fluent = []
    print("| Layers | Scale | Gap in P(positive) | Fluency lost | Repeats |\n|---|---|---|---|---|")
    for layers in TUNING_LAYERS:
        for scale in TUNING_SCALES:
            down, up = (scorer.replies(prompts, ["joy"], layers, signed) for signed in (-scale, scale))
            gap = statistics.fmean(high.positive - low.positive for low, high in zip(down, up, strict=True))
            loss = plain - min(statistics.fmean(fluencies(side)) for side in (down, up))
            print(f"| {layers} | {scale:g} | {gap:.2f} | {loss:.2f} | {repetition(down + up):.0%} |", flush=True)
            if loss <= MAX_FLUENCY_LOSS:
                fluent.append((gap, layers, scale))
    if not fluent:
        raise SystemExit(f"every setting lost more than {MAX_FLUENCY_LOSS} nats a token")
    _, layers, scale = max(fluent)
    print(f"\nbest: --layers {' '.join(map(str, layers))} --scale {scale:g}")


def evaluate(scorer: Scorer, layers: list[int], scale: float, replies_file: Path | None) -> None:
    """Prints the table for the held-out prompts."""
    prompts = (HERE / "held_out.txt").read_text().splitlines()
    noise = [f"random-{seed}" for seed in range(RANDOM_DIRECTIONS)]
    results = {
        f"fitted, {-scale:+g}": scorer.replies(prompts, ["joy"], layers, -scale),
        "0": scorer.replies(prompts, ["joy"], layers, 0),
        f"fitted, {scale:+g}": scorer.replies(prompts, ["joy"], layers, scale),
        f"random, {scale:+g}": scorer.replies(prompts, noise, layers, scale),
    }
    print(f"\n{scorer.model}, layers {layers}, {len(prompts)} held-out prompts; means with 95% intervals\n")
    print("| Direction, scale | P(positive) | Shift from 0 | Fluency | Repeats | Empty |\n|---|---|---|---|---|---|")
    for name, replies in results.items():
        tone = interval([reply.positive for reply in replies])
        shift = interval([reply.positive - plain.positive for reply, plain in zip(replies, results["0"], strict=True)])
        empty = sum(reply.fluency is None for reply in replies)
        print(f"| {name} | {tone} | {shift} | {interval(fluencies(replies))} | {repetition(replies):.0%} | {empty} |")
    if replies_file:
        rows = (
            {"condition": name, "prompt": prompt, **vars(reply)}
            for name, replies in results.items()
            for prompt, reply in zip(prompts, replies, strict=True)
        )
        replies_file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    """Fits, serves, and then tunes or evaluates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=BINARY, help="default: $WS_HOST_BIN")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--quantize", default="Q8_0", help="the weights' type, or null for as stored")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tune", action="store_true", help="search layers and scales on the tuning prompts")
    parser.add_argument("--layers", type=int, nargs="+", help="the layers to steer, from --tune")
    parser.add_argument("--scale", type=float, help="the direction's multiplier, from --tune")
    parser.add_argument("--replies", type=Path, help="also write every reply and its scores to this JSONL file")
    args = parser.parse_args()
    if not args.tune and not (args.layers and args.scale):
        parser.error("give --layers and --scale, or find them with --tune")

    hooked = sorted({layer for layers in TUNING_LAYERS for layer in layers}) if args.tune else args.layers
    flags = ["--model", args.model, "--device", args.device]
    flags += ["--set", f"model.quantize={args.quantize}", "--set", f"hooks.layers={hooked}"]
    with tempfile.TemporaryDirectory() as folder:
        fit(args.binary, flags, Path(folder) / "steer.assets")
        with serving(args.binary, [*flags, "--guests", folder]) as url:
            scorer = Scorer(url, args.model)
            if args.tune:
                tune(scorer)
            else:
                evaluate(scorer, args.layers, args.scale, args.replies)


if __name__ == "__main__":
    main()
