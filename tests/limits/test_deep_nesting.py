"""Nesting, wherever a client can put it, is read or refused without exhausting a stack."""

import json

import pytest
from straining import assert_serves

from api.exchanges import CHAT, refusal, user

# Python's own encoder recurses, so this stands in a body for what is nested.
HOLE = "the nested value"
MODELS = ["tiny_llama", "tiny_qwen2", "tiny_gpt_oss"]
OVER_THE_LIMIT = 100_000


def post(server, nested: str, **fields):
    body = json.dumps({"messages": [user("Hello.")], "max_tokens": 1} | fields)
    return server.http.post(CHAT, content=body.replace(json.dumps(HOLE), nested))


def arrays(depth: int) -> str:
    return "[" * depth + "]" * depth


def offering(parameters) -> dict:
    return {"tools": [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]}


PLACES = {
    "content": {"messages": [user(HOLE)]},
    "tool parameters": offering({"default": HOLE}),
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": HOLE}}}},
    "guest options": {"extra": {"controller": {"name": "steer", "options": {"directions": HOLE}}}},
    "metadata": {"metadata": {"a": HOLE}},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_body_that_nests_too_deeply_is_refused(shared, place):
    server = shared("tiny_llama")
    assert "levels deep" in refusal(post(server, arrays(OVER_THE_LIMIT), **PLACES[place]))["message"]
    assert_serves(server)


@pytest.mark.parametrize("model", MODELS)
def test_tool_parameters_as_deep_as_a_body_allows_are_rendered(shared, model):
    nested = '{"type": "array", "items": ' * 56 + "{}" + "}" * 56
    response = post(shared(model), nested, **offering({"type": "object", "properties": {"a": HOLE}}))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("depth", [120, OVER_THE_LIMIT])
def test_nesting_inside_the_strings_of_a_call_and_its_result_is_only_text(shared, model, depth):
    server, text = shared(model), f'{{"a": {arrays(depth)}}}'
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": text}}
    called = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1", "content": text}]
    response = post(server, "", messages=[user("Tide?"), *called])
    if depth == OVER_THE_LIMIT:
        assert refusal(response)["code"] == "context_length_exceeded"
    else:
        assert response.status_code == 200, response.text
    assert_serves(server)


@pytest.mark.parametrize("model", ["tiny_qwen2", "tiny_gpt_oss"])
def test_parameters_that_refer_to_themselves_are_rendered(shared, model):
    tree = {"type": "object", "properties": dict.fromkeys(["left", "right"], {"$ref": "#"})}
    response = post(shared(model), "", **offering(tree))
    assert response.status_code == 200, response.text
