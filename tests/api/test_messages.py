"""The forms in which clients send a conversation, in each of the three prompt formats."""

import pytest
from exchanges import CHAT, TOOL, flat, prompt_ids, refusal, said, tool_exchange, user


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def tokenizer(chat_format):
    return chat_format.tokenizer


def test_null_absent_and_empty_assistant_content_are_the_same(chat_format):
    forms = [{"content": None}, {}, {"content": ""}]
    plain = [[user("Name a fruit."), {"role": "assistant", **form}, user("Try again.")] for form in forms]
    for conversations in [plain, [tool_exchange(**form) for form in forms]]:
        null, absent, empty = (prompt_ids(chat_format.server, messages, tools=[TOOL]) for messages in conversations)
        assert null == absent == empty


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_reach_the_prompt_in_order_and_an_image_is_refused_outside_a_result(chat_format, tokenizer, role):
    def holding(content):
        if role == "tool":
            return tool_exchange(content)
        return [*([user("Hello.")] if role == "assistant" else []), said(role, content), user("When?")]

    ids = prompt_ids(chat_format.server, holding(parts("High at ", "06:40")))
    assert ids == prompt_ids(chat_format.server, holding("High at 06:40"))
    assert "High at 06:40" in tokenizer.decode(ids)

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    if role == "tool":
        reply = chat_format.server.chat(holding([*parts("See:"), image]), max_tokens=1, return_token_ids=True)
        assert "See:\n[The tool also returned a block of type image_url" in tokenizer.decode(reply["prompt_token_ids"])
        assert [warning["code"] for warning in reply["extra"]["warnings"]] == ["result_not_text"]
        return
    error = refusal(chat_format.server.post(CHAT, messages=holding([*parts("See:"), image])))
    assert "image_url" in error["message"] and "content[1]" in error["param"]


def test_a_reply_with_content_reasoning_and_a_call_can_be_sent_back(chat_format, tokenizer):
    messages = tool_exchange(content="Checking.", reasoning_content="Use the tool.")
    text = tokenizer.decode(prompt_ids(chat_format.server, messages, tools=[TOOL]))
    assert text.index("Checking.") < text.rindex("Oban") < text.rindex("2.1 m")


def test_tools_with_untyped_or_no_parameters_are_shown(chat_format, tokenizer):
    depth = {"anyOf": [{"type": "number"}, {"type": "null"}]}
    parameters = {"type": "object", "properties": {"port": {"type": "string"}, "depth": depth}, "required": ["port"]}
    tools = [
        {"type": "function", "function": f} for f in [{"name": "tide", "parameters": parameters}, {"name": "gong"}]
    ]
    text = tokenizer.decode(prompt_ids(chat_format.server, "Tide at Oban?", tools=tools))
    assert "depth" in text and "gong" in text


PLACES = {
    "user": lambda text: {"messages": [user(text)]},
    "split-parts": lambda text: {"messages": [user(parts(*text))]},
    "system": lambda text: {"messages": [said("system", text), user("Hello.")]},
    "assistant": lambda text: {"messages": [user("Hello."), said("assistant", text), user("Again.")]},
    "reasoning": lambda text: {"messages": tool_exchange(reasoning_content=text, content=text)},
    "tool-result": lambda text: {"messages": tool_exchange(text)},
    "tool-description": lambda text: {
        "messages": [user("Hello.")],
        "tools": [{"type": "function", "function": {"name": "tide", "description": text}}],
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_a_typed_marker_stays_text(chat_format, tokenizer, place):
    marker = chat_format.end_marker
    typed = f"My notes mention {marker} twice: {marker}. What is it?"
    ids, plain = (prompt_ids(chat_format.server, **PLACES[place](text)) for text in [typed, "My notes."])
    control = tokenizer.token_to_id(marker)
    assert ids.count(control) == plain.count(control)
    assert typed in tokenizer.decode(ids, skip_special_tokens=True)


def test_responses_items_make_the_same_prompt_as_chat_messages(chat_format):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide at Oban?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Use the tool."}]},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port":"Oban"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "2.1 m"},
    ]
    reply = chat_format.server.respond(items, instructions="Be brief.", tools=[flat(TOOL)], max_output_tokens=1)
    messages = [said("system", "Be brief."), *tool_exchange(reasoning_content="Use the tool.")]
    assert reply["usage"]["input_tokens"] == len(prompt_ids(chat_format.server, messages, tools=[TOOL]))
