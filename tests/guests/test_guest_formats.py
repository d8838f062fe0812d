"""A guest that ends a reply before it has its required format makes it incomplete, and never a success."""

import openai
import pydantic
import pytest
from probing import notes, scripted

from api.exchanges import CHAT, OBAN_TOOL, RESPONSES, content, finish_reasons, joined, user

QUESTION = "Which one do you mean?"
ENDINGS = {"halt": {"halt": "enough"}, "ask": {"ask": QUESTION}}
SCHEMA = {"const": {"port": "Oban"}}
NAMED = {"name": "tide", "schema": SCHEMA, "strict": True}
FORMATS = {
    "schema": {"response_format": {"type": "json_schema", "json_schema": NAMED}},
    "object": {"response_format": {"type": "json_object"}},
    "required call": {"tools": [OBAN_TOOL], "tool_choice": "required"},
}
REQUEST = {"messages": [user("Tide?")], "max_tokens": 200}


@pytest.fixture(params=ENDINGS)
def ending(request) -> dict:
    """An `extra` under which the reply ends with its first token."""
    return scripted(steps=[[0, ENDINGS[request.param]]])


def reasons(reply) -> tuple[str, str]:
    """As the client and the guest are told."""
    return reply["choices"][0]["finish_reason"], notes(reply)["finish"]


@pytest.mark.parametrize("required", FORMATS)
def test_the_client_and_the_guest_are_told_length(probe_server, ending, required):
    request = REQUEST | FORMATS[required] | {"extra": ending}
    assert reasons(probe_server.chat(**request)) == ("length", "length")
    assert finish_reasons(probe_server.stream(CHAT, **request)) == ["length"]


def test_a_response_is_incomplete(probe_server, ending):
    request = {"input": "Tide?", "text": {"format": {"type": "json_schema", **NAMED}}, "extra": ending}
    reply = probe_server.respond(**request)
    assert reply["status"] == "incomplete" and reply["incomplete_details"]["reason"]
    *_, last = (event for event in probe_server.stream(RESPONSES, **request) if event != "[DONE]")
    assert last["type"] == "response.incomplete"


def test_the_sdk_raises_its_error_for_a_reply_that_was_cut_short(probe_server, ending):
    class Tide(pydantic.BaseModel):
        port: str

    with pytest.raises(openai.LengthFinishReasonError):
        probe_server.openai.chat.completions.parse(
            model=probe_server.model, **REQUEST, response_format=Tide, extra_body={"extra": ending}
        )


def test_the_question_and_the_reason_still_reach_the_client(probe_server):
    asked, halted = (
        REQUEST | FORMATS["schema"] | {"extra": scripted(steps=[[0, ENDINGS[how]]])} for how in ["ask", "halt"]
    )
    assert content(probe_server.chat(**asked)).endswith(QUESTION)
    assert joined(probe_server.stream(CHAT, **asked)).endswith(QUESTION)
    assert probe_server.chat(**halted)["extra"]["halt_reason"] == "enough"


@pytest.mark.parametrize("fields", [{}, {"tools": [OBAN_TOOL]}], ids=["plain", "with an optional tool"])
def test_free_text_still_ends_with_stop(probe_server, ending, fields):
    assert reasons(probe_server.chat(**REQUEST, **fields, extra=ending)) == ("stop", "stop")


def test_harmony_that_is_free_to_call_a_strict_tool_or_not_ends_with_stop(serve, tiny_gpt_oss, probe, ending):
    strict = OBAN_TOOL | {"function": OBAN_TOOL["function"] | {"strict": True}}
    reply = serve(tiny_gpt_oss, guests=[probe]).chat(**REQUEST, tools=[strict], extra=ending)
    assert reasons(reply) == ("stop", "stop")


@pytest.mark.parametrize(("how", "reason"), [("halt", "stop"), ("ask", "length")])
def test_a_value_that_is_complete_is_spoilt_only_by_a_question(probe_server, how, reason):
    digit = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [7]}}}
    reply = probe_server.chat(**REQUEST, response_format=digit, extra=scripted(steps=[[0, ENDINGS[how]]]))
    assert content(reply).startswith("7") and reasons(reply) == (reason, reason)
