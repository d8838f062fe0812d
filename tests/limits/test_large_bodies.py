"""The memory and the work that a request takes follow the size of its body, and end when its client leaves."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from straining import assert_serves, load, unread, wait_for

from api.exchanges import CHAT, COMPLETIONS, RESPONSES, refusal, user

MEGABYTE = "moss and fern " * 75_000
# Just under `server.max_body_bytes`.
LARGEST = "moss and fern " * 590_000
SLIDING = {"model.context_length": 512, "kv.overflow": "slide"}
NO_RECALL = {"memory": {"recall": False}}


def answered_often(route: str, name: str, arguments: str) -> dict:
    """One call, and then 10,000 empty results with its id."""
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c1", "name": name, "arguments": arguments}
        result = {"type": "function_call_output", "call_id": "c1", "output": ""}
        return {"input": [user("Tide?"), call, *[result] * 10_000], "max_output_tokens": 1}
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c1", "content": ""}
    return {
        "messages": [user("Tide?"), {"role": "assistant", "tool_calls": [call]}, *[result] * 10_000],
        "max_tokens": 1,
    }


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_qwen2", "tiny_gpt_oss"])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize("large", ["arguments", "name"])
def test_a_large_call_is_not_copied_for_each_of_its_results(shared, model, route, large):
    server = shared(model)
    name, arguments = ("tide", f'{{"port": "{MEGABYTE}"}}') if large == "arguments" else ("t" * len(MEGABYTE), "{}")
    error = refusal(server.post(route, **answered_often(route, name, arguments)))
    assert error["code"] == "context_length_exceeded"
    assert_serves(server)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
@pytest.mark.parametrize("memory", [{}, {"namespace": "tides"}], ids=["unnamed", "in a namespace"])
def test_a_large_call_with_many_results_can_slide(serve_capped, request, model, memory):
    server = serve_capped(request.getfixturevalue(model), SLIDING)
    fields = answered_often(CHAT, "tide", f'{{"port": "{MEGABYTE}"}}')
    reply = server.chat(**fields, extra={"memory": memory})
    assert reply["extra"]["evicted_tokens"] > 100_000


def prompt(route: str, text: str) -> dict:
    return {CHAT: {"messages": [user(text)]}, COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}[route]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_six_prompts_of_8_mb_at_once_are_all_refused(shared, route):
    server = shared("tiny_llama")
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: server.post(route, **prompt(route, LARGEST)), range(6)))
    assert {refusal(response)["code"] for response in responses} == {"context_length_exceeded"}
    assert_serves(server)


def test_large_prompts_whose_clients_have_left_never_reach_the_engine(serve_capped, tiny_llama):
    server = serve_capped(tiny_llama, SLIDING)
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(unread(server, CHAT, **prompt(CHAT, LARGEST), n=2, extra=NO_RECALL))
    # Large bodies take turns, so this one is read after those.
    reply = server.chat(MEGABYTE, max_tokens=1, extra=NO_RECALL)
    wait_for(server, running=0, queued=0, generated_tokens=1)
    assert load(server)["prompt_tokens"] <= reply["usage"]["prompt_tokens"]


def test_a_request_that_cannot_be_queued_is_refused_before_its_guests_start(serve_capped, tiny_gpt_oss):
    server = serve_capped(tiny_gpt_oss, {"server.max_concurrency": 1, "server.max_queue": 1})
    refusing = {"prompt": "Moss", "extra": {"controller": {"name": "steer", "options": {"no_such_option": 1}}}}
    assert "no_such_option" in server.post(COMPLETIONS, **refusing).json()["error"]["message"]
    with unread(server, COMPLETIONS, prompt="Once", max_tokens=130_000, ignore_eos=True, n=2):
        wait_for(server, running=1, queued=1)
        assert refusal(server.post(COMPLETIONS, **refusing), 429)["code"] == "overloaded"


def test_values_inside_a_calls_arguments_count_against_a_limit(shared):
    server, arguments = shared("tiny_llama"), "[" + ",".join(["[" * 100 + "0" + "]" * 100] * 39_000) + "]"
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    error = refusal(server.post(CHAT, messages=[user("Tide?"), {"role": "assistant", "tool_calls": [call]}]))
    assert "JSON values in the calls' arguments" in error["message"]
    assert_serves(server)


def test_scoring_more_than_can_be_held_is_refused(shared):
    fields = {"prompt": [5] * 10_000, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 0}
    error = refusal(shared("tiny_llama").post(COMPLETIONS, **fields, extra={"overflow": "slide"}))
    assert error["param"] == "logprobs" and "3360000" in error["message"]


def test_the_metadata_of_waiting_responses_takes_no_more_than_its_text(serve_capped, tiny_llama):
    server = serve_capped(tiny_llama, SLIDING | {"server.max_concurrency": 1})
    metadata = {"a": json.loads("[" + ",".join(["[" * 55 + "]" * 55] * 2250) + "]")}
    with ExitStack() as connections:
        connections.enter_context(unread(server, COMPLETIONS, prompt="Moss", max_tokens=1 << 20, ignore_eos=True))
        wait_for(server, running=1)
        for count in range(1, 131):
            connections.enter_context(unread(server, RESPONSES, input="Tide?", metadata=metadata))
            wait_for(server, queued=count)
    assert_serves(server)
