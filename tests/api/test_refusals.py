"""A request that cannot be served gets an error that names the field, and nothing is silently dropped."""

import json

import pytest
from exchanges import CHAT, COMPLETIONS, RESPONSES, TOOL, function, greeting, refusal, said, user

from support import Server

ROUTES = [CHAT, COMPLETIONS, RESPONSES]
CONTEXT = 256
LIMITS = {"server.max_body_bytes": 20_000, "server.max_n": 3, "server.max_schema_bytes": 500}


@pytest.fixture(scope="module")
def limited(tiny_llama):
    with Server(tiny_llama, LIMITS | {"model.context_length": CONTEXT, "kv.overflow": "error"}) as server:
        yield server


ON_EVERY_ROUTE = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "warm"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"frequency_penalty": 1e300}, "frequency_penalty"),
    ({"seed": 0.5}, "seed"),
    ({"stop": [3]}, "stop[0]"),
    ({"stream": "yes"}, "stream"),
    ({"n": 4}, "n"),
    ({"logit_bias": {"tide": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"logit_bias": {"1024": 1}}, "logit_bias"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"controller": "default"}, "controller"),
    ({"extra_body": {"extra": {"controller": "default"}}}, "extra_body"),
    ({"extra": {"memory": {"namespace": ""}}}, "extra.memory.namespace"),
    ({"extra": {"memory": {"top_k": 0}}}, "extra.memory.top_k"),
    ({"extra": {"memory": {"prompt_tokens": 1025}}}, "extra.memory.prompt_tokens"),
    ({"extra": {"memory_policy": "absent"}}, "extra.memory_policy"),
    ({"extra": {"hooks": {"nvirt": 1000}}}, "extra.hooks.nvirt"),
]
ON_ONE_ROUTE = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [said("narrator", "Once.")]}, "messages[0].role"),
    (CHAT, {"messages": [user(7)]}, "messages[0].content"),
    (CHAT, {"messages": [user("Hi"), said("tool", "2.1 m", tool_call_id="c9")]}, "messages[1].tool_call_id"),
    (CHAT, {"max_tokens": -1}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "wind"}}}, "tool_choice"),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
    (CHAT, {"tools": [function("two words")]}, "tools[0].function.name"),
    (CHAT, {"tools": [function("tide", port={"description": "x" * 500})]}, "tools[0].function.parameters"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "response_format.schema"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": [1024]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 200, "n": 2}, "prompt"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"tools": [{"type": "telescope"}]}, "tools[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
]


@pytest.mark.parametrize(
    ("route", "fields", "param"), [(route, *case) for route in ROUTES for case in ON_EVERY_ROUTE] + ON_ONE_ROUTE
)
def test_a_bad_field_is_named(limited, route, fields, param):
    assert refusal(limited.post(route, **greeting(route) | fields))["param"] == param


@pytest.mark.parametrize("route", ROUTES)
def test_nulls_are_absent_and_harmless_fields_are_listed_as_ignored(limited, route):
    nulls = dict.fromkeys(["stop", "seed", "top_p", "logit_bias", "tools", "stream", "n", "extra"])
    response = limited.post(route, **greeting(route), **nulls, user="someone", service_tier="auto")
    assert response.json()["extra"]["ignored_fields"] == ["service_tier", "user"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud8"}', b"[" * 9000], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(limited, body):
    assert refusal(limited.http.post(COMPLETIONS, content=body))["code"] == "invalid_body"


def test_a_byte_order_mark_and_integers_written_as_floats_change_nothing(limited):
    fields = {"max_tokens": 5, "n": 2, "top_k": 40, "seed": 7, "temperature": 1}
    body = json.dumps({"prompt": "Tide"} | {name: float(value) for name, value in fields.items()})
    response = limited.http.post(COMPLETIONS, content=body.encode("utf-8-sig"))
    assert response.json()["choices"] == limited.complete("Tide", **fields)["choices"]


@pytest.mark.parametrize("chunked", [False, True], ids=["declared", "chunked"])
def test_a_body_over_the_limit_is_refused(limited, chunked):
    body = json.dumps({"prompt": "moss " * 5000}).encode()
    assert "20000" in refusal(limited.http.post(COMPLETIONS, content=iter([body]) if chunked else body), 413)["message"]


def test_unknown_routes_and_methods_get_json_errors(limited):
    assert "/v1/tides" in refusal(limited.http.get("/v1/tides"), 404)["message"]
    assert "/v1" in refusal(limited.http.post("/chat/completions"), 404)["message"]
    assert "GET" in refusal(limited.http.get(CHAT), 405)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_oversized_prompt_is_refused_with_both_counts(limited, tiny_server, stream):
    messages = [user("moss " * 600)]
    length = tiny_server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]
    error = refusal(limited.post(CHAT, messages=messages, stream=stream))
    assert error["code"] == "context_length_exceeded"
    assert str(length) in error["message"] and str(CONTEXT) in error["message"]


def test_a_reply_with_no_limit_ends_at_the_end_of_the_context(limited):
    # "~" merges with nothing in this vocabulary, so each adds one token.
    overhead = limited.chat("~", max_tokens=1)["usage"]["prompt_tokens"] - 1
    reply = limited.chat("~" * (CONTEXT - 3 - overhead), ignore_eos=True)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (CONTEXT - 3, 3)
    assert reply["choices"][0]["finish_reason"] == "length"
