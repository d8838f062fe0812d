"""A large schema is enforced or is refused with a cause, and the server outlives it either way."""

import json
from contextlib import ExitStack
from functools import reduce

import pytest
from straining import assert_serves, unread, wait_for

from api.exchanges import CHAT, RESPONSES, refusal, user
from support import vocabulary
from support.server import eventually

WAYS = ["response_format", "required tool", "responses"]
PATHS = {"response_format": "response_format", "required tool": "tools", "responses": "text.format"}


def closed(properties: dict, **keywords) -> dict:
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


def linked(length: int, link, last: dict) -> dict:
    """Definitions that `link` makes, each from a reference to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return closed({"a": {"$ref": "#/$defs/0"}}, required=["a"]) | {"$defs": definitions | {str(length): last}}


def chain(length: int) -> dict:
    return linked(length, lambda next: closed({"a": next}, required=["a"]), {"type": "null"})


def optional(count: int, each: dict) -> dict:
    return closed({f"p{index}": each for index in range(count)})


def send(server, way: str, schema: dict, tokens: int = 1, **fields):
    named = {"name": "form", "strict": True}
    if way == "responses":
        text = {"format": {"type": "json_schema", "schema": schema, **named}}
        return server.post(RESPONSES, input="Fill it in.", text=text, max_output_tokens=tokens, **fields)
    if way == "required tool":
        tool = {"type": "function", "function": {"parameters": schema, **named}}
        fields |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    else:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema, **named}}
    return server.post(CHAT, messages=[user("Fill it in.")], max_tokens=tokens, **fields)


def finished(shared, model: str, way: str, schema: dict, favoured: dict | None = None):
    """The value in a reply that must have ended by itself."""
    known = vocabulary.harmony(True) if model == "harmony_gpt_oss" else vocabulary.chatml()
    # Random weights would spend thousands of tokens on reasoning and on white space.
    wanted = {"<|end|>": 100, '":{"': 90, "}}}": 85, '{"': 80, '":': 70, ",": 60, '"': 50} | dict.fromkeys("{:}", 30)
    bias = {known.id(token): value for token, value in (wanted | (favoured or {})).items() if token in known.tokens}
    response = send(shared(model), way, schema, 3000, logit_bias=bias)
    assert response.status_code == 200, response.text
    reply = response.json()
    if way == "responses":
        assert reply["status"] == "completed"
        return json.loads(reply["output"][-1]["content"][0]["text"])
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == ("tool_calls" if way == "required tool" else "stop")
    return json.loads(choice["message"]["content"] or choice["message"]["tool_calls"][0]["function"]["arguments"])


# A prompt that describes such a schema fits only in the real vocabulary.
ENFORCED = [("tiny_llama", "response_format"), *(("harmony_gpt_oss", way) for way in WAYS)]


@pytest.mark.parametrize(("model", "way"), ENFORCED)
def test_a_chain_of_250_definitions_is_followed_to_its_end(shared, model, way):
    assert finished(shared, model, way, chain(250)) == json.loads('{"a":' * 251 + "null" + "}" * 251)


@pytest.mark.parametrize(("model", "way"), ENFORCED)
def test_an_object_of_500_optional_properties_that_allows_others_is_enforced(shared, model, way):
    schema = optional(500, {"type": "boolean"}) | {"additionalProperties": True}
    # Left to themselves, they would never end a key of their own making.
    assert finished(shared, model, way, schema, {"{": 95, "}": 95}) == {}


@pytest.mark.parametrize(("model", "way"), ENFORCED)
def test_an_object_of_1000_optional_properties_is_enforced(shared, model, way):
    schema = optional(1000, {"type": "boolean"})
    value = finished(shared, model, way, schema)
    assert value and set(value) <= set(schema["properties"]) and {type(item) for item in value.values()} == {bool}


TOO_LARGE = {
    "optional properties": (optional(7000, {}), "at most 1000 optional properties"),
    "repeated requirement": (optional(5000, {}) | {"required": ["p0"] * 4000}, "at most 1000 optional properties"),
    "long chain": (
        linked(220, lambda next: reduce(lambda inner, _: {"items": inner}, range(50), next), {}),
        "nest too deeply",
    ),
    # A reference with a sibling is replaced by what it names, so each link doubles the whole.
    "doubling chain": (
        linked(40, lambda next: closed(dict.fromkeys("ab", next | {"type": "object"})), {}),
        "to compile",
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_schema_that_is_too_large_is_refused_with_its_cause(shared, kind, way):
    server, (schema, cause) = shared("harmony_gpt_oss"), TOO_LARGE[kind]
    error = refusal(send(server, way, schema))
    assert cause in error["message"] and error["param"].startswith((PATHS[way], "tool_choice"))
    assert_serves(server)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "(" * 5000 + "a" + ")" * 5000}, "nested"),
        ({"type": "string", "pattern": "^" + "a?" * 60_000 + "$", "minLength": 3}, "to compile"),
    ],
    ids=["groups", "options"],
)
def test_a_pattern_that_is_too_deep_is_refused_with_its_cause(shared, schema, cause):
    server = shared("tiny_llama")
    assert cause in refusal(send(server, "response_format", schema))["message"]
    assert_serves(server)


def test_requests_that_each_hold_a_large_grammar_are_bounded_together(serve, tiny_llama):
    schema = linked(12, lambda next: closed(dict.fromkeys("ab", next | {"type": "object"}), required=["a", "b"]), {})
    server = serve(tiny_llama, {"server.max_concurrency": 1, "kv.overflow": "slide"})
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}}
    statuses = []
    with ExitStack() as streams:
        endless = {"prompt": "Moss", "max_tokens": 1 << 20, "ignore_eos": True}
        streams.enter_context(unread(server, "/v1/completions", **endless))
        wait_for(server, running=1)
        while 429 not in statuses and len(statuses) < 40:
            body = {"messages": [user("Fill it in.")], "stream": True, **fields}
            statuses.append(streams.enter_context(server.http.stream("POST", CHAT, json=body)).status_code)
    assert set(statuses[:-1]) == {200} and statuses[-1] == 429
    wait_for(server, running=0, queued=0)
    eventually(lambda: send(server, "response_format", schema).status_code == 200, "the memory to be given back")
