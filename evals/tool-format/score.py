"""Scores free greedy generation on the tool-format task. Flags that it does not know go to `ws-host serve`."""

import argparse
import json
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))
from local_server import BINARY, call, serving

SHOTS = 3
REPLY_TOKENS = 32
CONCURRENCY = 16
Z_95 = 1.96

Conversation = list[dict[str, str]]


@dataclass(frozen=True)
class Condition:
    """A way to ask."""

    name: str
    extra: dict[str, Any]
    shots: int = 0


BASELINES = [
    Condition("Instruction alone", {"hooks": False}),
    Condition(f"Instruction and {SHOTS} examples as text", {"hooks": False}, SHOTS),
]
ADAPTED = [
    Condition("Adapter, default gate", {}),
    Condition("Adapter, gate held open", {"gate": {"name": "default", "options": {"threshold": 0}}}),
]


@dataclass(frozen=True)
class Result:
    """One condition's score."""

    condition: str
    right: int
    total: int
    interval: tuple[float, float]
    mean_prompt_tokens: float
    replies: list[str]


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% Wilson interval of a share."""
    centre = right + Z_95**2 / 2
    reach = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    return max(0.0, (centre - reach) / (total + Z_95**2)), min(1.0, (centre + reach) / (total + Z_95**2))


def read(path: Path) -> list[Conversation]:
    """A file from generate.py."""
    return [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]


def score(url: str, condition: Condition, items: list[Conversation], train: list[Conversation]) -> Result:
    """Asks for every item's call. Each item has examples of its own, so that no lucky set decides the score."""
    model = call(f"{url}/v1/models")["data"][0]["id"]

    def ask(index: int) -> Any:
        system, user, _ = items[index]
        examples = [turn for shot in random.Random(index).sample(train, condition.shots) for turn in shot[1:]]
        body = {"model": model, "messages": [system, *examples, user], "extra": condition.extra}
        return call(f"{url}/v1/chat/completions", body | {"temperature": 0, "max_tokens": REPLY_TOKENS})

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        answers = list(pool.map(ask, range(len(items))))
    replies = [answer["choices"][0]["message"]["content"] or "" for answer in answers]
    right = sum(reply.strip() == item[-1]["content"] for reply, item in zip(replies, items, strict=True))
    prompt_tokens = sum(answer["usage"]["prompt_tokens"] for answer in answers) / len(items)
    return Result(condition.name, right, len(items), wilson(right, len(items)), prompt_tokens, replies)


def main() -> None:
    """Starts a server, and prints a row for each condition."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, required=True, help="where generate.py wrote its files")
    parser.add_argument("--split", choices=["tuning", "held_out"], default="tuning", help="default: tuning")
    parser.add_argument("--adapter", type=Path, help="without one, only the baselines are scored")
    parser.add_argument("--skip-baselines", action="store_true", help="score only the adapter")
    parser.add_argument("--binary", default=BINARY, help="default: $WS_HOST_BIN")
    parser.add_argument("--json", type=Path, help="also write the scores and every reply to this file")
    args, flags = parser.parse_known_args()
    conditions = ([] if args.skip_baselines else BASELINES) + (ADAPTED if args.adapter else [])
    if not conditions:
        parser.error("--skip-baselines needs --adapter")
    if args.adapter:
        flags += ["--set", f"hooks.adapter={json.dumps(str(args.adapter.resolve()))}"]
    items, train = read(args.folder / f"{args.split}.jsonl"), read(args.folder / "train.jsonl")

    results = []
    with serving(args.binary, flags) as url:
        print(f"{len(items)} items of the {args.split} split\n")
        print("| Condition | Exact match | 95% interval | Prompt tokens |\n|---|---|---|---|")
        for condition in conditions:
            result = score(url, condition, items, train)
            share, (low, high) = result.right / result.total, result.interval
            row = f"{result.condition} | {share:.1%} | {low:.1%} to {high:.1%} | {result.mean_prompt_tokens:.0f}"
            print(f"| {row} |", flush=True)
            results.append(asdict(result))
    if args.json:
        args.json.write_text(json.dumps({"split": args.split, "results": results}, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
