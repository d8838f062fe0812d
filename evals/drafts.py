"""Times real replies with drafts and without, and with llama.cpp's lookup decoding if that is given."""

import argparse
import inspect
import json
import random
import re
import statistics
import subprocess
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any

from local_server import BINARY, call, serving

MAX_TOKENS = 400
QUESTIONS = [
    "Why is the sky blue?",
    "Suggest a weekend trip for someone who likes hills, and say what to pack.",
    "Tell me a short story about a lighthouse keeper.",
    "How do I keep basil alive indoors?",
]


def edits() -> Iterator[tuple[str, str]]:
    """Requests to change a function of Python's own library, each with the function as it was."""
    renamings: list[tuple[Callable[..., object], str, str]] = [
        (statistics.median, "data", "values"),
        (statistics.median_low, "data", "points"),
        (textwrap.indent, "prefix", "lead"),
        (textwrap.shorten, "width", "limit"),
    ]
    for function, old, new in renamings:
        block = f"```python\n{inspect.getsource(function)}```"
        yield f"{block}\n\nRename `{old}` to `{new}` in this code. Reply with the whole updated code.", block


def tool_results() -> Iterator[str]:
    rng = random.Random(0)
    for _ in range(4):
        lines = [
            f"{rng.choice(['INFO', 'WARN', 'ERROR'])} worker-{rng.randint(1, 9)} "
            f"{rng.choice(['opened', 'closed', 'could not read'])} /var/jobs/{rng.randint(1000, 9999)}.json"
            for _ in range(10)
        ]
        yield "The tool `read_log` returned:\n\n" + "\n".join(lines) + "\n\nQuote these log lines to me exactly."


def tasks() -> dict[str, list[dict[str, Any]]]:
    def asking(text: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": MAX_TOKENS}

    return {
        "Editing a file": [asking(text) for text, _ in edits()],
        "The same, with `prediction`": [
            asking(text) | {"prediction": {"type": "content", "content": old}} for text, old in edits()
        ],
        "Quoting a tool's result": [asking(text) for text in tool_results()],
        "Chatting": [asking(text) for text in QUESTIONS],
    }


def decode(url: str, body: dict[str, Any]) -> tuple[str, int, float]:
    """A reply, its tokens after the first, and their time. The prompt is cached for both timed calls."""
    times = []
    for limit in (1, 1, MAX_TOKENS):
        began = time.perf_counter()
        reply = call(f"{url}/v1/chat/completions", body | {"max_tokens": limit})
        times.append(time.perf_counter() - began)
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"] - 1, times[2] - times[1]


def llama_rate(program: str, model: str, bodies: list[dict[str, Any]], drafts: int) -> float:
    """`llama-lookup`'s own decode rate, on the same requests in SmolLM2's chat format."""
    tokens = seconds = 0.0
    for body in bodies:
        prompt = f"<|im_start|>user\n{body['messages'][0]['content']}<|im_end|>\n<|im_start|>assistant\n"
        system = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        flags = ["-m", model, "-c", "2048", "-n", str(MAX_TOKENS), "--temp", "0", "--spec-draft-n-max", str(drafts)]
        run = subprocess.run([program, *flags, "--no-escape", "-p", system + prompt], capture_output=True, check=True)
        found = re.search(rb"decoded +(\d+) tokens in +([\d.]+) seconds", run.stdout + run.stderr)
        if not found:
            raise SystemExit(f"{program} printed no rate")
        tokens, seconds = tokens + int(found[1]), seconds + float(found[2])
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ws-host serve`.")
    parser.add_argument("--model", required=True, help="a GGUF of SmolLM2")
    parser.add_argument("--llama-lookup", metavar="PROGRAM")
    args, flags = parser.parse_known_args()
    flags += ["--model", args.model, "--set", "kv.pool_mib=1024", "--set"]
    with (
        serving(BINARY, [*flags, "speculation.enabled=false"]) as plain,
        serving(BINARY, [*flags, "speculation.enabled=true"]) as drafting,
    ):
        for name, bodies in tasks().items():
            runs = [[decode(url, body) for url in (plain, drafting)] for body in bodies]
            rates = [sum(run[1] for run in arm) / sum(run[2] for run in arm) for arm in zip(*runs, strict=True)]
            row = {"task": name, "plain": round(rates[0]), "drafts": round(rates[1])}
            row["same replies"] = f"{sum(without[0] == drafted[0] for without, drafted in runs)} of {len(runs)}"
            if args.llama_lookup and "prediction" not in bodies[0]:
                for label, drafts in (("llama.cpp", 0), ("its lookup", 16)):
                    row[label] = round(llama_rate(args.llama_lookup, args.model, bodies, drafts))
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
