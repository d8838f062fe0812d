"""Schemas and tool choices bind even random weights, in each of the three prompt formats."""

import json

import jsonschema
import pytest
from exchanges import CHAT, OBAN_TOOL, bounded, calls, content, finish_reasons, function, joined, refusal, user

from support import vocabulary

SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Oban", "Île de Ré", "🦀"]},
        "height": {"type": "integer", "minimum": 0, "maximum": 12},
        "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    },
    "required": ["port", "height", "code", "flags"],
    "additionalProperties": False,
    "$defs": {"flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}},
}
TOOLS = [OBAN_TOOL, bounded("wind", unit=["knots", "m/s"])]
POSSIBLE_CALLS = [("tide", {"port": "Oban"}), ("wind", {"unit": "knots"}), ("wind", {"unit": "m/s"})]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reading", "schema": schema, "strict": True}}


@pytest.fixture
def sampled(chat_format):
    """Random weights would never end a stretch of reasoning, so ending one is favoured."""
    hurry = {vocabulary.harmony().id("<|end|>"): 100} if chat_format.is_harmony else {}
    return {"messages": [user("Tide at Oban?")], "temperature": 1, "seed": 1, "max_tokens": 600, "logit_bias": hurry}


def test_every_reply_fits_the_schema(chat_format, sampled):
    reply = chat_format.server.chat(**sampled, n=6, response_format=schema_format(SCHEMA))
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    events = chat_format.server.stream(CHAT, **sampled, response_format=schema_format(SCHEMA))
    jsonschema.validate(json.loads(joined(events)), SCHEMA)
    assert finish_reasons(events) == ["stop"]


def test_json_object_gives_an_object(chat_format, sampled):
    # They would not close a string or an object either.
    sampled["logit_bias"] |= {vocabulary.chatml().id('"'): 60, vocabulary.chatml().id("}"): 30}
    reply = chat_format.server.chat(**sampled, response_format={"type": "json_object"})
    assert isinstance(json.loads(content(reply)), dict)


def test_a_required_call_is_to_one_of_the_tools(chat_format, sampled):
    reply = chat_format.server.chat(**sampled, n=6, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    for choice in reply["choices"]:
        (call,) = calls(choice["message"])
        assert choice["finish_reason"] == "tool_calls" and call in POSSIBLE_CALLS


def test_a_named_tool_is_the_one_called(chat_format, sampled):
    named = {"type": "function", "function": {"name": "wind"}}
    for choice in chat_format.server.chat(**sampled, n=4, tools=TOOLS, tool_choice=named)["choices"]:
        assert {name for name, _ in calls(choice["message"])} == {"wind"}


def test_a_schema_that_is_cut_short_ends_with_length(tiny_server):
    reply = tiny_server.chat("Tide at Oban?", response_format=schema_format(SCHEMA), max_tokens=4)
    assert reply["choices"][0]["finish_reason"] == "length" and content(reply).lstrip().startswith("{")


def test_a_guests_mask_narrows_what_the_schema_allows(generic_tools):
    spelling = [vocabulary.chatml().id(token) for token in ['"', "l", "o", "w", "<|im_end|>"]]
    mask = [sum(1 << token % 32 for token in spelling if token // 32 == word) for word in range(32)]
    extra = {"controller": {"name": "probe", "options": {"start": [{"allow": mask}]}}}
    wanted = schema_format({"enum": ["high", "low", "slack"]})
    reply = generic_tools.server.chat("Tide?", n=6, temperature=2, seed=1, response_format=wanted, extra=extra)
    assert [choice["message"]["content"] for choice in reply["choices"]] == ['"low"'] * 6


def test_a_one_of_whose_branches_overlap_is_refused_with_what_to_use(tiny_server):
    wanted = schema_format({"oneOf": [{"type": "integer"}, {"type": "number"}]})
    assert "Use anyOf" in refusal(tiny_server.post(CHAT, messages=[user("Hello.")], response_format=wanted))["message"]


def test_a_bias_cannot_override_a_schema(tiny_server):
    fields = {"response_format": schema_format({"enum": ["high"]}), "logit_bias": {vocabulary.chatml().id("z"): 100}}
    assert json.loads(content(tiny_server.chat("Tide?", max_tokens=60, **fields))) == "high"


@pytest.mark.parametrize("schema", [{"type": "tide"}, {"$ref": "#/$defs/absent"}, {"type": "string", "pattern": "("}])
def test_a_schema_that_cannot_be_compiled_is_refused(tiny_server, schema):
    response = tiny_server.post(CHAT, messages=[user("Hello.")], response_format=schema_format(schema))
    assert refusal(response)["param"].startswith("response_format")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("^(?=.*[0-9]).{8,}$", "look-ahead"), ("(?<!a)b", "look-behind"), (r"(a)\1", "backreferences"), ("(", "unclosed")],
)
def test_a_pattern_that_cannot_be_compiled_is_refused_with_its_cause(tiny_server, pattern, cause):
    tool = function("sign_up", password={"type": "string", "pattern": pattern})
    wanted = schema_format(tool["function"]["parameters"])
    tool["function"]["strict"] = True
    for fields in [{"response_format": wanted}, {"tools": [tool], "tool_choice": "required"}]:
        assert cause in refusal(tiny_server.post(CHAT, messages=[user("Hello.")], max_tokens=1, **fields))["message"]
