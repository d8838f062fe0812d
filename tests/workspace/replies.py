"""Requests and readings that the workspace tests share."""

import random

from support import ROOT

COMPLETIONS = "/v1/completions"
STRICT = ROOT / "configs" / "strict.yaml"
EXACT = {"model.precision": "f32"}


def prompt_of(length: int, seed: int = 0) -> list[int]:
    """Ids that are ordinary tokens in every tiny vocabulary."""
    return random.Random(seed).choices(range(3, 800), k=length)


def generate(server, prompt, tokens: int, **fields) -> dict:
    """A greedy reply of exactly that many tokens, with their ids and logprobs."""
    return server.complete(prompt, max_tokens=tokens, ignore_eos=True, logprobs=0, return_token_ids=True, **fields)


def ids(reply: dict) -> list[list[int]]:
    return [choice["token_ids"] for choice in reply["choices"]]


def logprobs(reply: dict) -> list[float]:
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def cached(reply: dict) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def steps(reply: dict) -> list[dict]:
    return reply["extra"]["trace"]["steps"]


def error_of(response, status: int = 400) -> dict:
    assert response.status_code == status, response.text
    return response.json()["error"]


def engine(server) -> dict:
    return server.get("/health")["engine"]
