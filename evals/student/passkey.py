"""Hides a five-digit key in filler, and counts how often each model repeats it at the end."""

import argparse
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
from local_server import BINARY, call, serving

OPENING = "A pass key is hidden in the text below. Find it and remember it.\n\n"
FILLER = "The tide comes in. The boats go out. The gulls fly over. The day goes on. "
NEEDLE = "The pass key is {key}. Remember it. {key} is the pass key. "
QUESTION = "\n\nWhat is the pass key? The pass key is"
# The trials are spread evenly through the text, and reported in this many parts of it.
PARTS = 5


def prompt(fillers: int, depth: float, key: int) -> str:
    """`depth` is the share of the filler that comes before the key."""
    before = round(depth * fillers)
    return OPENING + FILLER * before + NEEDLE.format(key=key) + FILLER * (fillers - before) + QUESTION


def complete(url: str, text: str) -> tuple[str, int]:
    """A greedy continuation, and the prompt's length in tokens."""
    reply = call(f"{url}/v1/completions", {"prompt": text, "temperature": 0, "max_tokens": 8})
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]


def measure(url: str, args: argparse.Namespace) -> str:
    """A row of the table, without the model's name."""
    short, long = (complete(url, prompt(fillers, 0, 10_000))[1] for fillers in (1, 2))
    fillers, generator = max(1, 1 + (args.tokens - short) // (long - short)), random.Random(args.seed)
    keys = [generator.randrange(10_000, 100_000) for _ in range(PARTS * args.trials)]
    prompts = [prompt(fillers, (index + 0.5) / len(keys), key) for index, key in enumerate(keys)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda text: complete(url, text), prompts))
    found = [re.findall(r"\d+", text)[:1] == [str(key)] for (text, _), key in zip(replies, keys, strict=True)]
    parts = [found[start : start + args.trials] for start in range(0, len(found), args.trials)]
    return " | ".join([str(replies[0][1]), *(f"{sum(part) / len(part):.0%}" for part in [found, *parts])])


def main() -> None:
    """Serves each model in turn, and prints a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=2000, help="the prompt's length")
    parser.add_argument("--trials", type=int, default=20, help="for each fifth of the text")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.trials < 1:
        parser.error(f"--trials: expected at least 1, found {args.trials}")
    depths = [f"At {100 * part // PARTS}-{100 * (part + 1) // PARTS}%" for part in range(PARTS)]
    print(f"| Model | Tokens | Found | {' | '.join(depths)} |\n{'|---' * (3 + PARTS)}|")
    for model in args.models:
        with serving(BINARY, ["--model", model, "--device", args.device, "--set", "hooks.enabled=false"]) as url:
            print(f"| {model} | {measure(url, args)} |", flush=True)


if __name__ == "__main__":
    main()
