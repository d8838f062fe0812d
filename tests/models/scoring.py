"""Logprobs from the server and from transformers, in one shape."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

EXACT = {"model.precision": "f32"}
# In nats, for every logprob, under `model.precision: f32`.
EXACT_TOLERANCE = 0.002
# In nats, for the mean over a prompt, under the default precision. That rounds KV to 16 bits and activations to 8,
# so a router's close call can fall the other way and move a single token much further.
FAST_TOLERANCE = 0.2
ALTERNATIVES = 5


def random_prompt(length: int, seed: int = 0) -> list[int]:
    """Ids that are ordinary tokens in every tiny vocabulary."""
    return np.random.default_rng([seed, length]).integers(3, 800, length).tolist()


@torch.inference_mode()
def reference_logprobs(model, tokens: list[int]) -> np.ndarray:
    """[position, vocabulary]: row i is the distribution of token i + 1."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1).numpy()


@dataclass
class Scores:
    """Each token after the first, with the likeliest alternatives at its position."""

    tokens: list[int]
    logprobs: list[float]
    alternatives: list[dict[int, float]]

    def errors(self, reference: np.ndarray) -> np.ndarray:
        return np.abs(reference[np.arange(len(reference)), self.tokens[1:]] - self.logprobs)

    def assert_exact(self, reference: np.ndarray):
        assert self.errors(reference).max() < EXACT_TOLERANCE
        for row, found in zip(reference, self.alternatives, strict=True):
            np.testing.assert_allclose(list(found.values()), row[list(found)], atol=EXACT_TOLERANCE, rtol=0)
            best = sorted(found.values())[-ALTERNATIVES:]
            np.testing.assert_allclose(best, np.sort(row)[-ALTERNATIVES:], atol=EXACT_TOLERANCE, rtol=0)


def score(server, prompt: list[int], generate: int = 0) -> Scores:
    """Scores a prompt, and then that many sampled tokens, which go through decode."""
    options = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    reply = server.complete(
        prompt, echo=True, logprobs=ALTERNATIVES, max_tokens=generate, temperature=1, seed=1, **options
    )
    (choice,) = reply["choices"]
    tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
    assert len(tokens) == len(prompt) + generate
    assert [token_id(name) for name in logprobs["tokens"]] == tokens
    assert logprobs["token_logprobs"][0] is None
    alternatives = [{token_id(name): value for name, value in top.items()} for top in logprobs["top_logprobs"][1:]]
    return Scores(tokens, logprobs["token_logprobs"][1:], alternatives)


def token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def assert_matches(server, model, prompt: list[int], generate: int = 0):
    scores = score(server, prompt, generate)
    scores.assert_exact(reference_logprobs(model, scores.tokens))


def assert_close(server, model, prompt: list[int], generate: int = 0):
    scores = score(server, prompt, generate)
    assert scores.errors(reference_logprobs(model, scores.tokens)).mean() < FAST_TOLERANCE


def assert_deterministic(serve, model, settings: dict):
    """A reply has the same bits whatever else runs, however its prompt is cut, and from the cache."""
    prompts = [random_prompt(length) for length in (1, 3, 17, 40, 70, 150)]

    def replies(server, clients: int) -> list:
        def reply(prompt):
            fields = {"max_tokens": 12, "logprobs": 3, "temperature": 1, "seed": 5, "ignore_eos": True}
            return server.complete(prompt, **fields)["choices"][0]["logprobs"]

        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(reply, prompts))

    server = serve(model, settings)
    alone = replies(server, 1)
    assert replies(server, 6) == alone
    small_steps = {"server.max_concurrency": 7, "server.max_step_tokens": 7, "model.threads": 1}
    assert replies(serve(model, settings | small_steps), 6) == alone
