"""Scores `best-of` and `beam` against one sample, on generated word problems with one right number."""

import argparse
import random
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from local_server import BINARY, call, serving

TEMPERATURE = 0.7
ARMS: dict[str, dict[str, Any]] = {
    "One sample": {},
    "`best-of`, n = 4": {"extra": {"controller": {"name": "best-of", "options": {"n": 4}}}},
    "`best-of`, n = 8": {"extra": {"controller": {"name": "best-of", "options": {"n": 8}}}},
    "Greedy": {"temperature": 0},
    "`beam`, width 4": {"extra": {"controller": "beam"}},
}


def problem(rng: random.Random) -> tuple[str, int]:
    """A question that takes two steps, and its answer."""
    name, things = rng.choice(["Ada", "Ben", "Cleo", "Dev"]), rng.choice(["apples", "coins", "stamps", "books"])
    many, some, few = rng.randint(20, 60), rng.randint(5, 19), rng.randint(2, 4)
    story, answer = rng.choice(
        [
            (f"{name} has {many} {things}, buys {some} more and then loses {few}.", many + some - few),
            (
                f"{name} has {few} boxes with {some} {things} in each, and finds {many} more {things}.",
                few * some + many,
            ),
            (f"{name} has {many} {things}, and gives {few} {things} to each of 4 friends.", many - 4 * few),
            (f"{name} has {many} {things}, sells {some} and then gives away {few} more.", many - some - few),
        ]
    )
    return f"{story} How many {things} does {name} have now? Work it out, and end with the answer.", answer


def attempt(url: str, fields: dict[str, Any], item: tuple[int, tuple[str, int]]) -> tuple[int, int]:
    """Whether the reply's last number is right, and how many tokens were generated."""
    seed, (question, answer) = item
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 200, "seed": seed}
    reply = call(f"{url}/v1/chat/completions", body | {"temperature": TEMPERATURE} | fields)
    numbers = re.findall(r"\d+", reply["choices"][0]["message"]["content"] or "")
    return int(numbers[-1:] == [str(answer)]), reply["usage"]["completion_tokens"]


def percent(values: list[int], sign: str = "") -> str:
    """The mean, with its 95% bootstrap interval over problems."""
    rng = random.Random(0)
    means = sorted(100 * statistics.fmean(rng.choices(values, k=len(values))) for _ in range(2000))
    return f"{100 * statistics.fmean(values):{sign}.1f} ({means[50]:{sign}.1f} to {means[-51]:{sign}.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ws-host serve`.")
    parser.add_argument("-n", type=int, default=400, help="problems")
    parser.add_argument("--clients", type=int, default=16, help="requests at once")
    args, flags = parser.parse_known_args()
    rng = random.Random(1)
    problems = list(enumerate(problem(rng) for _ in range(args.n)))
    print("| Decoding | Right, % | Gain over one sample | Tokens generated |\n|---|---|---|---|")
    with serving(BINARY, flags) as url, ThreadPoolExecutor(args.clients) as pool:
        baseline: list[int] = []
        for name, fields in ARMS.items():
            results = list(pool.map(partial(attempt, url, fields), problems))
            right = [result[0] for result in results]
            gain = percent([new - old for new, old in zip(right, baseline, strict=True)], "+") if baseline else ""
            baseline = baseline or right
            tokens = statistics.fmean(result[1] for result in results)
            print(f"| {name} | {percent(right)} | {gain} | {tokens:.0f} |", flush=True)


if __name__ == "__main__":
    main()
