"""Each sampling field changes what it should, on tiny random weights."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from exchanges import CHAT, content, finish_reasons, joined, user

from support import Server, vocabulary

PROMPT = [40, 41, 42, 43]
A, B = 64, 65  # "a" and "b"


@pytest.fixture(scope="module")
def server(tiny_llama):
    """Exact, so that a sequence's company in a batch cannot tip a close choice."""
    with Server(tiny_llama, {"model.precision": "f32"}) as server:
        yield server


def generate(server, **fields) -> dict:
    defaults = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.complete(PROMPT, **defaults | fields)


def tokens(server, **fields) -> list[int]:
    return generate(server, **fields)["choices"][0]["token_ids"]


def likeliest(server) -> dict[int, float]:
    """The twenty likeliest first tokens and their probabilities, best first."""
    (top,) = generate(server, max_tokens=1, logprobs=20)["choices"][0]["logprobs"]["top_logprobs"]
    return {int(name.split(":")[1]): math.exp(top[name]) for name in sorted(top, key=top.get, reverse=True)}


def first_tokens(server, **fields) -> Counter:
    replies = (generate(server, max_tokens=1, n=16, seed=1000 * seed, **fields) for seed in range(40))
    return Counter(choice["token_ids"][0] for reply in replies for choice in reply["choices"])


def test_a_seed_repeats_a_reply_whatever_else_is_running(server):
    alone = tokens(server, temperature=1, seed=5)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda seed: tokens(server, temperature=1, seed=seed), [5, 6, 5, 7, -1, 5]))
    assert [reply == alone for reply in together] == [True, False, True, False, False, True]


def test_without_a_seed_replies_vary(server):
    assert tokens(server, temperature=2) != tokens(server, temperature=2)


def test_a_seed_of_minus_one_is_no_seed_and_any_other_is_fixed(server):
    assert tokens(server, temperature=2, seed=-1) != tokens(server, temperature=2, seed=-1)
    assert tokens(server, temperature=2, seed=-2) == tokens(server, temperature=2, seed=-2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_the_narrowest_truncation_is_greedy(server, narrow):
    assert tokens(server, temperature=1.5, seed=1, **narrow) == tokens(server)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_samples_follow_the_tempered_distribution_of_the_top_k(server, temperature):
    weights = {token: chance ** (1 / temperature) for token, chance in list(likeliest(server).items())[:4]}
    counts = first_tokens(server, temperature=temperature, top_k=4)
    assert set(counts) <= set(weights)
    for token, weight in weights.items():
        # Four standard deviations of a share of 640 draws, at its widest.
        assert counts[token] / counts.total() == pytest.approx(weight / sum(weights.values()), abs=0.08)


def test_top_p_and_min_p_keep_exactly_the_tokens_within_their_bounds(server):
    ids, chances = zip(*likeliest(server).items(), strict=True)
    assert set(first_tokens(server, temperature=1, top_p=sum(chances[:2]) + chances[2] / 2)) == set(ids[:3])
    assert set(first_tokens(server, temperature=1, min_p=(chances[2] + chances[3]) / 2 / chances[0])) == set(ids[:3])


def test_logit_bias_forces_and_bans_without_changing_logprobs(server):
    best, second, *_ = chances = likeliest(server)
    assert tokens(server, max_tokens=1, logit_bias={best: -100}) == [second]
    (choice,) = generate(server, logit_bias={second: 100}, logprobs=0, temperature=0.5, top_k=5)["choices"]
    assert choice["token_ids"] == [second] * 24
    assert math.exp(choice["logprobs"]["token_logprobs"][0]) == pytest.approx(chances[second], rel=1e-3)


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-0.5, 1)])
def test_penalties_follow_openais_formula(server, frequency, presence):
    fields = {"frequency_penalty": frequency, "presence_penalty": presence, "logprobs": 20, "max_tokens": 100}
    (choice,) = generate(server, **fields)["choices"]
    assert choice["token_ids"] != tokens(server, max_tokens=100)
    seen = Counter()
    for name, top in zip(choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"], strict=True):
        penalised = {other: top[other] - frequency * seen[other] - presence * (seen[other] > 0) for other in top}
        assert penalised[name] == pytest.approx(max(penalised.values()), abs=1e-3)
        seen[name] += 1


def test_the_end_of_a_turn_stops_the_reply_unless_it_is_ignored(server):
    ending = {"logit_bias": {vocabulary.chatml().id("<|im_end|>"): 100}, "max_tokens": 5}
    reply = server.chat("Hello.", **ending)
    assert (content(reply) or "", reply["choices"][0]["finish_reason"]) == ("", "stop")
    assert server.chat("Hello.", **ending, ignore_eos=True)["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize("stop", ["aaa", ["b", "aaa"]])
def test_stop_is_a_string_or_a_list(server, stop):
    reply = server.complete("x", logit_bias={A: 100}, stop=stop, max_tokens=9)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "stop")
    assert reply["usage"]["completion_tokens"] == 3


def test_n_gives_distinct_choices_and_counts_the_prompt_once(server):
    request = {"messages": [user("Hello.")], "temperature": 2, "seed": 3, "max_tokens": 12, "ignore_eos": True}
    reply, events = server.chat(**request, n=3), server.stream(CHAT, **request, n=3)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2] and len(set(texts)) == 3
    assert reply["usage"]["prompt_tokens"] == server.chat(**request)["usage"]["prompt_tokens"]
    assert reply["usage"]["completion_tokens"] == 36
    assert [joined(events, index=index) for index in range(3)] == texts
    assert [finish_reasons(events, index) for index in range(3)] == [["length"]] * 3


def test_chat_logprobs_carry_true_bytes_and_sorted_alternatives(server):
    lead = vocabulary.o200k_tokens().index(b"\xf0")
    reply = server.chat("Hello.", max_tokens=2, logprobs=True, top_logprobs=4, logit_bias={lead: 100})
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[0xF0], [0xF0]]
    for entry in entries:
        values = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(values) == 4 and values == sorted(values, reverse=True) and entry["logprob"] <= values[0] < 0


def test_echo_puts_the_prompt_before_the_reply(server):
    reply = server.complete("the harbour ", echo=True, logprobs=1, max_tokens=2, logit_bias={B: 100})
    (choice,) = reply["choices"]
    names, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"] == "".join(names) == "the harbour bb"
    assert offsets == [len("".join(names[:count])) for count in range(len(names))]
    assert reply["usage"]["total_tokens"] == len(names)


@pytest.mark.parametrize("prompts", [["one", "the other"], [[5, 6], [7]]], ids=["texts", "ids"])
def test_several_prompts_get_a_choice_each(server, prompts):
    expected = [server.complete(prompt, max_tokens=6)["choices"][0]["text"] for prompt in prompts]
    assert [choice["text"] for choice in server.complete(prompts, max_tokens=6)["choices"]] == expected
