"""Times each kind of request over HTTP, beside the plain model's: `python evals/serving/kinds.py --model FILE`."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
from local_server import BINARY, HTTP, call, serving

ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name", "count"],
}
# No reply comes to the end of this list.
SCHEMA = {"name": "list", "schema": {"type": "array", "items": ITEM, "minItems": 1000}}
TRIPWIRE = {"name": "tripwire", "options": {"asset": "probe", "threshold": 1}}
KINDS: dict[str, dict[str, Any]] = {
    "Plain": {"extra": {"hooks": False}},
    "The default request": {},
    "A JSON schema": {"response_format": {"type": "json_schema", "json_schema": SCHEMA}, "ignore_eos": False},
    "`tripwire`": {"extra": {"controller": TRIPWIRE}},
    "`top_logprobs: 20`": {"logprobs": True, "top_logprobs": 20},
    "`top_k: 40`, `top_p: 0.95`": {"top_k": 40, "top_p": 0.95},
    "`frequency_penalty`": {"frequency_penalty": 0.5},
}


def write_probe(url: str, guests: Path) -> None:
    """Gives `tripwire` a random direction at the last hooked layer."""
    shape = {"input": [[0]], "layers": [0], "positions": "last"}
    reply = post(f"{url}/v1/activations", shape)
    hidden = json.loads(reply[8 : 8 + int.from_bytes(reply[:8], "little")])["0.0"]["shape"][1]
    layer = call(f"{url}/health")["hooks"]["layers"][-1]
    layers = [{"layer": layer, "vector": [random.uniform(-0.1, 0.1) for _ in range(hidden)]}]
    (guests / "tripwire.assets").mkdir()
    probe = {"version": 2, "kind": "probe", "site": "resid_post", "layers": layers}
    (guests / "tripwire.assets/probe").write_text(json.dumps(probe))


def post(url: str, body: dict[str, Any]) -> bytes:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with HTTP.open(request, timeout=900) as reply:
        return bytes(reply.read())


def rate(send: Callable[[int], bytes], clients: int) -> float:
    """Tokens a second, from the first request to the last byte. Parsing the replies is not timed."""
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        replies = list(pool.map(send, range(clients)))
        elapsed = time.perf_counter() - began
    usages = (json.JSONDecoder().raw_decode(reply.rpartition(b'"usage":')[2].decode())[0] for reply in replies)
    return float(sum(usage["completion_tokens"] for usage in usages) / elapsed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ws-host serve`.")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as data, serving(BINARY, [*flags, "--guests", data, "--data", data]) as url:
        write_probe(url, Path(data))

        def timed(fields: dict[str, Any], clients: int, tokens: int) -> float:
            def send(client: int) -> bytes:
                messages = [{"role": "user", "content": f"List {client} things."}]
                body = {"messages": messages, "max_tokens": tokens, "temperature": 1, "ignore_eos": True}
                return post(f"{url}/v1/chat/completions", body | fields)

            return rate(send, clients)

        print("| Request | Clients | Tokens/s | Share of plain |\n|---|---|---|---|")
        for clients in args.clients:
            for fields in KINDS.values():
                timed(fields, clients, 4)
            rounds = [[timed(fields, clients, args.tokens) for fields in KINDS.values()] for _ in range(args.repeats)]
            medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
            for name, median in zip(KINDS, medians, strict=True):
                print(f"| {name} | {clients} | {median:,.0f} | {median / medians[0]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
