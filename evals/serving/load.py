"""Measures streaming from a running ws-host with guidellm 0.8.1, an outside load generator.

Decode rates are taken as `ws-host bench` takes them: the batch size over the mean time between the tokens of the
sequence that joined last, while all the others run. Token counts are the server's `usage`, so no tokenizer is needed.
The table goes to stderr and the JSON to stdout.
"""

import argparse
import asyncio
import importlib
import json
import multiprocessing
import random
import statistics
import string
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# Seconds for guidellm's workers to collect their requests before the first is due.
LEAD_IN = 0.5
# Seconds by which the timed sequence follows the rest of its batch, and the tokens by which they outlast it.
LAST_JOINS, OUTLAST = 0.25, 384
# A stream of this length is still running when its time is up.
ENDLESS = 30_000


@dataclass
class Server:
    url: str
    extra: Json
    patience: float

    def health(self) -> Json:
        with urllib.request.urlopen(f"{self.url}/health", timeout=self.patience) as response:
            return dict(json.load(response))

    def wait_for(self, running: int) -> None:
        """Waits until the server is ready and runs at least this many sequences."""
        deadline, found = time.monotonic() + self.patience, "nothing"
        while time.monotonic() < deadline:
            try:
                if (count := self.health()["engine"]["running"]) >= running:
                    return
                found = str(count)
            except OSError as error:
                found = str(error)
            time.sleep(0.05)
        raise RuntimeError(f"expected a ready server with {running} running sequences, found {found}")

    def fields(self) -> Json:
        return {"temperature": 1, "ignore_eos": True, "extra": self.extra}

    def complete(self, **fields: Any) -> HTTPResponse:
        body = json.dumps(self.fields() | fields).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", body, {"Content-Type": "application/json"})
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=self.patience)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"the server answered {error.code}: {error.read().decode()}") from None
        return response

    def prompt_tokens(self, prompt: str) -> int:
        with self.complete(prompt=prompt, max_tokens=64) as response:
            return int(json.load(response)["usage"]["prompt_tokens"])

    def token_times(self, prompt: str, others: int, seconds: float) -> list[float]:
        """When each token of one stream arrived. Asking for ids gives a chunk to tokens that have no text."""
        self.wait_for(others)
        times, end = [], time.time() + seconds
        with self.complete(prompt=prompt, max_tokens=ENDLESS, stream=True, return_token_ids=True) as response:
            for line in response:
                if (now := time.time()) > end:
                    break
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RuntimeError(f"the stream failed: {chunk['error']}")
                    times += [now for choice in chunk["choices"] for _ in choice.get("token_ids") or []]
        return times


@dataclass
class Timed:
    """What guidellm saw of one request, in seconds since the epoch. A stream that was cut off has no `usage`."""

    due: float
    sent: float
    first: float
    last: float
    finished: bool
    worker: int
    prompt_tokens: int
    output_tokens: int

    def gap(self) -> float:
        return (self.last - self.first) / (self.output_tokens - 1)


def letters(count: int) -> str:
    """Unseeded, so that no run meets another's prefixes. There are no spaces, which would be half of all tokens."""
    return "".join(random.choices(string.ascii_lowercase, k=count))


def spread(seconds: list[float]) -> Json:
    if not seconds:
        raise RuntimeError("nothing was timed; raise --seconds or lower the sizes")
    ms = sorted(1000 * value for value in seconds)
    return {"count": len(ms), "p50": statistics.median(ms), "p99": ms[ceil(0.99 * len(ms)) - 1], "max": ms[-1]}


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


class Load:
    def __init__(self, server: Server, args: argparse.Namespace) -> None:
        self.server, self.args = server, args
        # The slow import comes first, to overlap the model's loading, and stays out of the worker processes.
        self.guidellm = importlib.import_module("guidellm.benchmark.entrypoints")
        self.schemas = importlib.import_module("guidellm.schemas.benchmark")
        self.settings = importlib.import_module("guidellm.settings").settings
        server.wait_for(0)
        # One short batch warms the server up, and shows how many letters make a token.
        prompts = [letters(args.batch_depth * 2) for _ in range(args.batch)]
        with ThreadPoolExecutor(args.batch) as pool:
            self.letters_per_token = sum(map(len, prompts)) / sum(pool.map(server.prompt_tokens, prompts))

    def prompt(self, tokens: int) -> str:
        return letters(round(tokens * self.letters_per_token))

    def row(self, at: float, depth: int, tokens: int) -> Json:
        return {"relative_timestamp": LEAD_IN + at, "prompt": self.prompt(depth), "output_tokens_count": tokens}

    def drive(self, profile: str, rows: list[Json], seconds: float) -> list[Timed]:
        """Runs guidellm over the rows, and returns the requests that got a token, in the order they were due."""
        self.settings.max_worker_processes = self.args.workers
        self.settings.max_concurrency = self.args.workers * len(rows)
        backend = {"kind": "openai_http", "target": self.server.url, "request_format": "/v1/completions"}
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "prompts.jsonl"
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            spec = {
                "backend": backend | {"http2": False, "extras": {"body": self.server.fields()}},
                "profile": {"kind": profile},
                "constraints": [{"kind": "max_duration", "seconds": LEAD_IN + seconds}],
                "data": [{"kind": "json_file", "path": data, "load_kwargs": {"split": "train", "cache_dir": folder}}],
                "outputs": [],
            }
            scenario = self.schemas.BenchmarkScenario.create(scenario=None, spec=spec)
            report, _ = asyncio.run(self.guidellm.benchmark_generative_text(args=scenario, progress=False))
        requests = report.benchmarks[0].requests
        if requests.errored:
            raise RuntimeError(f"{len(requests.errored)} requests failed: {requests.errored[0].info.error}")
        require(not any(request.cached_tokens for request in requests.successful), "a prompt hit the prefix cache")
        timed = [
            Timed(
                due=request.info.timings.targeted_start,
                sent=request.request_start_time,
                first=request.first_token_iteration,
                last=request.last_token_iteration,
                finished=request.info.status == "completed",
                worker=request.info.scheduler_node_id,
                prompt_tokens=request.prompt_tokens or 0,
                output_tokens=request.output_tokens or 0,
            )
            for request in [*requests.successful, *requests.incomplete]
            if request.first_token_iteration is not None
        ]
        return sorted(timed, key=lambda request: request.due)

    @staticmethod
    def depth(requests: list[Timed], wanted: int) -> int:
        found = round(statistics.mean(request.prompt_tokens for request in requests))
        require(abs(found - wanted) <= 8 + 0.05 * wanted, f"expected prompts of about {wanted} tokens, found {found}")
        return found

    def single(self) -> Json:
        """The median of several requests in turn, after one to warm up."""
        args = self.args
        rows = [self.row(0, args.depth, args.tokens) for _ in range(args.repeats + 1)]
        done = [request for request in self.drive("synchronous", rows, args.seconds) if request.finished]
        done = sorted(done, key=lambda request: request.sent)[1:]
        require(bool(done), "no timed request finished; raise --seconds or lower --tokens")
        return {
            "sequences": 1,
            "prompt_tokens": self.depth(done, args.depth),
            "decode_tok_s": 1 / statistics.median(request.gap() for request in done),
            "first_token_ms": spread([request.first - request.sent for request in done]),
        }

    def batch(self) -> Json:
        """One wave, whose last sequence is shorter than the rest, so that it sees neither prefill nor draining."""
        args = self.args
        rows = [self.row(0, args.batch_depth, args.tokens + OUTLAST) for _ in range(args.batch - 1)]
        wave = self.drive("replay", [*rows, self.row(LAST_JOINS, args.batch_depth, args.tokens)], args.seconds)
        require(len(wave) == args.batch and wave[-1].finished, "the batch did not finish; raise --seconds")
        last = wave[-1]
        together = min(request.last for request in wave) - max(request.first for request in wave)
        return {
            "sequences": args.batch,
            "prompt_tokens": self.depth([request for request in wave if request.finished], args.batch_depth),
            "decode_tok_s": args.batch / last.gap(),
            "full_batch_share": max(together, 0) / (last.last - last.first),
            "streams_in_its_worker": sum(request.worker == last.worker for request in wave),
            "first_token_ms": spread([request.first - request.sent for request in wave]),
        }

    def mixed(self) -> Json:
        """Streams run throughout. Long prompts arrive at a fixed pace, and a short one halfway between each two."""
        args = self.args
        arrivals = [args.settle + args.interval * number for number in range(args.long_prompts)]
        rows = [self.row(0, args.batch_depth, ENDLESS) for _ in range(args.batch)]
        for at in arrivals:
            rows += [self.row(at, args.long_depth, 8), self.row(at + args.interval / 2, args.batch_depth, 8)]
        seconds = arrivals[-1] + 2 * args.interval
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            reader = pool.submit(self.server.token_times, self.prompt(args.batch_depth), args.batch, seconds)
            timed = self.drive("replay", rows, seconds)
            times = reader.result()
        streams, done = timed[: args.batch], [request for request in timed[args.batch :] if request.finished]
        middle = (args.long_depth + args.batch_depth) / 2
        long = [request for request in done if request.prompt_tokens > middle]
        short = [request for request in done if request.prompt_tokens <= middle]
        require(bool(long), "no long prompt finished; raise --interval")
        start, end = long[0].sent, max(request.last for request in done)
        return {
            "sequences": args.batch,
            "streams_throughout": sum(request.first <= start and request.last >= end for request in streams),
            "long_prompt_tokens": self.depth(long, args.long_depth),
            "long_prompts_sent": args.long_prompts,
            "interval_s": args.interval,
            "long_first_token_ms": spread([request.first - request.sent for request in long]),
            "short_first_token_ms": spread([request.first - request.sent for request in short]),
            "gap_ms": spread([after - before for before, after in pairwise(times) if after > start and before < end]),
            "gap_source": "one more stream, read with the standard library: guidellm keeps only each stream's mean",
        }


def show(name: str, result: Json) -> None:
    for key, value in result.items():
        if isinstance(value, dict):
            value = "p50 {p50:.1f}  p99 {p99:.1f}  max {max:.1f}  of {count}".format(**value)
        elif isinstance(value, float):
            value = f"{value:.2f}"
        print(f"{name:<7}{key:<23}{value}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    names = ["single", "batch", "mixed"]
    parser.add_argument("url", help="the server, as in http://127.0.0.1:8000")
    parser.add_argument("--runs", nargs="+", choices=names, default=names, help="what to measure")
    parser.add_argument("--extra", type=json.loads, default='{"hooks": false}', help="each request's `extra`")
    parser.add_argument("--tokens", type=int, default=512, help="tokens to time in a sequence")
    parser.add_argument("--depth", type=int, default=2048, help="prompt tokens of the single sequence")
    parser.add_argument("--repeats", type=int, default=3, help="timed requests of the single sequence")
    parser.add_argument("--batch", type=int, default=32, help="concurrent streams")
    parser.add_argument("--batch-depth", type=int, default=512, help="prompt tokens of each of them")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of the single and batch runs")
    parser.add_argument("--long-depth", type=int, default=8192, help="tokens of a long prompt")
    parser.add_argument("--long-prompts", type=int, default=6, help="how many long prompts arrive")
    parser.add_argument("--interval", type=float, default=1, help="seconds between long prompts")
    parser.add_argument("--settle", type=float, default=2, help="seconds that streams run before the first of them")
    parser.add_argument("--workers", type=int, default=8, help="guidellm's worker processes")
    parser.add_argument("--patience", type=float, default=30, help="seconds to wait for the server")
    args = parser.parse_args()

    server = Server(args.url.rstrip("/"), args.extra, args.patience)
    try:
        load = Load(server, args)
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    results: dict[str, Json] = {}
    for name in args.runs:
        began = time.monotonic()
        try:
            results[name] = getattr(load, name)()
        except RuntimeError as error:
            results[name] = {"error": str(error)}
        show(name, results[name] | {"wall_s": time.monotonic() - began})
    health = server.health()
    about = {"model": health["model"], "device": health["device"], "preemptions": health["engine"]["preemptions"]}
    print(json.dumps(about | {"extra": args.extra, "tokens": args.tokens} | results))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
