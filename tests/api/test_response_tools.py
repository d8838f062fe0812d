"""The tools that Codex sends to /v1/responses, in its shapes."""

import re

import pytest
from exchanges import RESPONSES, TOOL, flat, function, refusal

PATCH_RULES = """start: begin hunk+ end
begin: "*** Begin Patch" LF
end: "*** End Patch" LF?
hunk: "*** Add File: " /(.+)/ LF add+
add: "+" /(.*)/ LF -> line
%import common.LF
"""
PATCH = '*** Begin Patch\n*** Add File: a.txt\n+say "</b>" \\ é\n+\n*** End Patch\n'
GOALS = {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [flat(TOOL) | {"strict": False}]}
CODEX = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
QUESTION = {"type": "message", "id": "m1", "role": "user", "content": [{"type": "input_text", "text": "Go."}]}


def custom(name: str, syntax: str | None = None, definition: str = "") -> dict:
    format = {"type": "grammar", "syntax": syntax, "definition": definition} if syntax else {"type": "text"}
    return {"type": "custom", "name": name, "description": "Edits.", "format": format}


def calling(chat_format, name: str, body: str, *, is_text: bool) -> dict:
    if chat_format.is_harmony:
        return chat_format.forcing(f"<|channel|>commentary to=functions.{name}<|message|>{body}<|call|>")
    rest = f'"input":\n{body}' if is_text else f'"arguments": {body}}}\n'
    return chat_format.forcing(f'<tool_call>\n{{"name": "{name}", {rest}</tool_call><|im_end|>')


def only_item(server, items: list, **fields) -> dict:
    """The reply's one item, which the SDK must get alike from a stream."""
    (item,) = server.respond(items, **CODEX, **fields)["output"]
    events = list(server.openai.responses.create(model="any", input=items, stream=True, extra_body=CODEX | fields))
    (streamed,) = events[-1].response.output
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert events[-1].type == "response.completed" and text == item.get("input", item.get("arguments"))
    assert streamed.to_dict() | {"id": item["id"], "call_id": item["call_id"]} == item
    return item


def seen_by_model(chat_format, items: list, **fields) -> list[dict]:
    extra = {"controller": {"name": "probe", "options": {"start": ["request"]}}, "trace": True}
    reply = chat_format.server.respond(items, max_output_tokens=1, extra=extra, **fields)
    return next(note["value"] for note in reply["extra"]["trace"]["notes"] if note["key"] == "messages")


def test_a_namespaces_call_has_separate_names_and_can_be_sent_back(chat_format):
    extra = calling(chat_format, "goals__tide", '{"port":"Oban"}', is_text=False)
    call = only_item(chat_format.server, [QUESTION], tools=[GOALS, flat(TOOL)], extra=extra)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "goals", "tide")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "2.1 m"}
    said = seen_by_model(chat_format, [QUESTION, call, result], tools=[GOALS])
    assert said[1]["calls"] == [["goals__tide", '{"port":"Oban"}']]


def test_a_custom_tools_input_is_text_under_its_grammar(chat_format):
    tools = [flat(TOOL), custom("apply_patch", "lark", PATCH_RULES)]
    extra = calling(chat_format, "apply_patch", PATCH, is_text=True)
    call = only_item(chat_format.server, [QUESTION], tools=tools, extra=extra)
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"]}
    result["output"] = [{"type": "input_text", "text": "Done."}]
    said = seen_by_model(chat_format, [QUESTION, call, result], tools=tools)
    assert (said[1]["calls"], said[2]["text"]) == ([["apply_patch", PATCH]], "Done.")

    wrong = calling(chat_format, "apply_patch", "Not a patch.", is_text=True)
    assert (
        "forbids" in refusal(chat_format.server.post(RESPONSES, input="Go.", tools=tools, extra=wrong), 422)["message"]
    )


def test_free_text_may_hold_a_closing_tag(generic_tools):
    text = "a </tool_call> b <"
    extra = calling(generic_tools, "note", text, is_text=True)
    assert only_item(generic_tools.server, [QUESTION], tools=[custom("note")], extra=extra)["input"] == text


def test_random_weights_follow_a_chosen_custom_tools_regex(tagged):
    tools, choice = [flat(TOOL), custom("dial", "regex", r"^[0-9]{3}-[a-c]$")], {"type": "custom", "name": "dial"}
    for seed in range(4):
        (call,) = tagged.server.respond("Go.", tools=tools, tool_choice=choice, temperature=1, seed=seed)["output"]
        assert re.fullmatch("[0-9]{3}-[a-c]", call["input"])


def test_tools_may_come_in_an_input_item(harmony):
    functions = {"type": "namespace", "name": "functions", "tools": [custom("exec", "lark", r"start: /[\s\S]+/")]}
    items = [{"type": "additional_tools", "id": "t1", "role": "developer", "tools": [functions, GOALS]}, QUESTION]
    extra = calling(harmony, "exec", "text(1)", is_text=True)
    call = only_item(harmony.server, items, tool_choice="auto", extra=extra)
    assert (call["namespace"], call["name"], call["input"]) == ("functions", "exec", "text(1)")


def test_hosted_tools_are_dropped_and_named(tiny_server):
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "tool_search", "execution": "client"}]
    plain, reply = (tiny_server.respond("Go.", tools=[flat(TOOL), *more], max_output_tokens=1) for more in [[], hosted])
    (warning,) = reply["extra"]["warnings"]
    assert (warning["code"], warning["tools"]) == ("tools_dropped", ["tool_search", "web_search"])
    assert reply["usage"]["input_tokens"] == plain["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("tool", "param"),
    [
        ({"type": "funtcion", "name": "tide"}, "tools[1].type"),
        (custom("edit", "lark", "start: missing"), "tools[1].format"),
        (custom("edit", "peg"), "tools[1].format.syntax"),
        (GOALS | {"tools": [GOALS]}, "tools[1].tools[0].type"),
        (GOALS | {"name": "other", "tools": [custom("two words")]}, "tools[1].tools[0].name"),
    ],
)
def test_a_bad_tool_is_refused_by_its_own_place(tiny_server, tool, param):
    first = GOALS | {"tools": [flat(TOOL), custom("note")]}
    assert refusal(tiny_server.post(RESPONSES, input="Go.", tools=[first, tool]))["param"] == param


def test_a_custom_tool_does_not_make_a_lax_functions_schema_fail(tiny_server):
    lax = flat(function("find", path={"type": "string", "pattern": "^(?!tmp)"}))
    assert tiny_server.respond("Go.", tools=[lax, custom("note")], max_output_tokens=1)["output"]
