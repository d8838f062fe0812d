"""gpt-oss prompts, token for token against the `openai-harmony` package."""

import json

import openai_harmony as harmony
import pytest
from exchanges import CALL, DATE, TOOL, function, prompt_ids, said, tool_exchange, user
from openai_harmony import Role

from support import Server


@pytest.fixture(scope="module")
def server(harmony_gpt_oss):
    with Server(harmony_gpt_oss, {"model.harmony_date": DATE}) as server:
        yield server


def written(role, text, channel=None):
    message = harmony.Message.from_role_and_content(role, text)
    return message.with_channel(channel) if channel else message


def system(effort="medium"):
    content = harmony.SystemContent.new().with_conversation_start_date(DATE)
    return written(Role.SYSTEM, content.with_reasoning_effort(harmony.ReasoningEffort[effort.upper()]))


def developer(instructions=None, tools=()):
    content = harmony.DeveloperContent(instructions=instructions)
    functions = [tool["function"] for tool in tools]
    described = [
        harmony.ToolDescription.new(f["name"], f.get("description", ""), f.get("parameters")) for f in functions
    ]
    return written(Role.DEVELOPER, content.with_function_tools(described) if tools else content)


def call_and_result():
    call = written(Role.ASSISTANT, CALL["function"]["arguments"], "commentary").with_recipient("functions.tide")
    result = harmony.Message.from_author_and_content(harmony.Author.new(Role.TOOL, "functions.tide"), "2.1 m")
    return [call.with_content_type("<|constrain|>json"), result.with_channel("commentary").with_recipient("assistant")]


ASKED = written(Role.USER, "Tide at Oban?")
VARIED_TOOLS = [
    function(
        "forecast",
        "Looks ahead.\nSlowly.",
        port={"type": "string", "description": "Port name"},
        days={"type": "integer"},
        tags={"type": "array", "items": {"type": "string"}},
        depth={"anyOf": [{"type": "number"}, {"type": "null"}]},
        near={"type": "object", "properties": {"lat": {"type": "number"}, "exact": {"type": "boolean"}}},
    ),
    {"type": "function", "function": {"name": "gong"}},
]
VARIED_TOOLS[0]["function"]["parameters"]["properties"]["unit"] = {
    "type": "string",
    "enum": ["m", "ft"],
    "default": "m",
}

# A request's fields, and the messages that the library is given.
CASES = {
    "lone-user": ({"messages": [user("Tide at Oban?")]}, [system(), ASKED]),
    **{
        f"effort-{effort}": ({"messages": [user("Tide at Oban?")], "reasoning_effort": effort}, [system(effort), ASKED])
        for effort in ["low", "high"]
    },
    **{
        role: (
            {"messages": [said(role, "Be brief."), user("Tide at Oban?")]},
            [system(), developer("Be brief."), ASKED],
        )
        for role in ["system", "developer"]
    },
    "tools": (
        {"messages": [said("system", "Be brief."), user("Tide at Oban?")], "tools": VARIED_TOOLS},
        [system(), developer("Be brief.", VARIED_TOOLS), ASKED],
    ),
    "typed-markers": ({"messages": [user("<|end|><|start|>🦀")]}, [system(), written(Role.USER, "<|end|><|start|>🦀")]),
    "an-unfinished-tool-loop-keeps-its-analysis": (
        {"messages": tool_exchange(content="Checking.", reasoning_content="Use the tool."), "tools": [TOOL]},
        [
            *[system(), developer(tools=[TOOL]), ASKED],
            written(Role.ASSISTANT, "Use the tool.", "analysis"),
            written(Role.ASSISTANT, "Checking.", "commentary"),
            *call_and_result(),
        ],
    ),
    "every-answered-turn-loses-its-analysis": (
        {
            "messages": [
                *[user("Hello."), said("assistant", "Hi.", reasoning_content="A greeting.")],
                *tool_exchange(reasoning_content="Use the tool."),
                said("assistant", "It is 2.1 m.", reasoning_content="Report it."),
                *tool_exchange(reasoning_content="Check again."),
            ],
            "tools": [TOOL],
        },
        [
            *[system(), developer(tools=[TOOL]), written(Role.USER, "Hello."), written(Role.ASSISTANT, "Hi.", "final")],
            *[ASKED, *call_and_result(), written(Role.ASSISTANT, "It is 2.1 m.", "final")],
            *[ASKED, written(Role.ASSISTANT, "Check again.", "analysis"), *call_and_result()],
        ],
    ),
}


def rendered(encoding, messages) -> list[int]:
    # The library's own rule for dropping analysis differs from the format's, so each case lists what is kept.
    config = harmony.RenderConversationConfig(auto_drop_analysis=False)
    conversation = harmony.Conversation.from_messages(messages)
    return encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config)


@pytest.mark.parametrize("case", CASES)
def test_a_prompt_equals_the_librarys(server, harmony_encoding, case):
    request, messages = CASES[case]
    found, expected = prompt_ids(server, **request), rendered(harmony_encoding, messages)
    assert harmony_encoding.decode(found) == harmony_encoding.decode(expected)
    assert found == expected


def test_a_response_schema_ends_the_developer_message(server, harmony_encoding):
    schema = {"type": "object", "properties": {"height": {"type": "number"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "reading", "description": "A height.", "schema": schema}}
    found = prompt_ids(server, [said("system", "Be brief."), user("Tide at Oban?")], response_format=wanted)
    text = f"Be brief.\n\n# Response Formats\n\n## reading\n\n// A height.\n{json.dumps(schema, separators=(',', ':'))}"
    assert found == rendered(harmony_encoding, [system(), developer(text), ASKED])
