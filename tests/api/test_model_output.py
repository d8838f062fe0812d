"""What clients see of given model output, which a controller forces token by token."""

import json

import pytest
from exchanges import CHAT, RESPONSES, TOOL, calls, choices, finish_reasons, flat, joined, refusal, user

FINAL = "<|channel|>final<|message|>"
THOUGHT = "<|channel|>analysis<|message|>Six sevens.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"port":"Oban"}<|call|>'
HARMONY_CALL = f"<|channel|>commentary to=functions.tide <|constrain|>json{ARGUMENTS}"
TAGGED_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
OBAN = ("tide", {"port": "Oban"})
QUESTION = [user("Tide at Oban?")]


def read(chat_format, output: str, **fields) -> tuple:
    """Content, reasoning, calls and finish reason, which must be the same streamed or not."""
    request = {"messages": QUESTION, "max_tokens": 300, "extra": chat_format.forcing(output)} | fields
    (choice,) = chat_format.server.chat(**request)["choices"]
    message, events = choice["message"], chat_format.server.stream(CHAT, **request)
    content, reasoning = message["content"] or "", message.get("reasoning_content") or ""
    assert (joined(events), joined(events, "reasoning_content")) == (content, reasoning)
    assert finish_reasons(events) == [choice["finish_reason"]]
    assert streamed_calls(events) == [call["function"] for call in message.get("tool_calls") or []]
    assert "<|" not in json.dumps(message)
    return content, reasoning, calls(message) if choice["finish_reason"] != "length" else None, choice["finish_reason"]


def streamed_calls(events) -> list[dict]:
    """Joins call deltas, each of which has an index; only a call's first has its id, type and name."""
    found, ids = [], set()
    for delta in (delta for choice in choices(events) for delta in choice["delta"].get("tool_calls") or []):
        opening = [delta.get("id"), delta.get("type"), delta["function"].get("name")]
        if delta["index"] == len(found):
            assert all(opening) and delta["type"] == "function" and delta["id"] not in ids
            ids.add(delta["id"])
            found.append({"name": delta["function"]["name"], "arguments": ""})
        else:
            assert not any(opening)
        found[delta["index"]]["arguments"] += delta["function"].get("arguments") or ""
    return found


def test_reasoning_has_its_own_field_and_the_end_of_a_message_does_not_stop(harmony):
    assert read(harmony, f"{THOUGHT}{FINAL}42<|return|>") == ("42", "Six sevens.", [], "stop")


def test_a_reply_cut_inside_its_reasoning_has_no_content(harmony):
    limit = len(harmony.encode("<|channel|>analysis<|message|>Six"))
    assert read(harmony, THOUGHT, max_tokens=limit) == ("", "Six", None, "length")


def test_a_preamble_is_content_beside_the_call(harmony):
    output = f"{THOUGHT}<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant{HARMONY_CALL}"
    assert read(harmony, output, tools=[TOOL]) == ("Checking.", "Six sevens.", [OBAN], "tool_calls")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.tide<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.tide<|constrain|>json",
        "<|channel|>commentary to=functions.tide json",
        "<|channel|>analysis to=functions.tide",
        "<|channel|>commentary to=functions.tide<|channel|>commentary",
    ],
)
def test_each_way_of_heading_a_call_names_the_tool(harmony, header):
    assert read(harmony, header + ARGUMENTS, tools=[TOOL]) == ("", "", [OBAN], "tool_calls")


@pytest.mark.parametrize(
    "before",
    ["<|channel|>hmm!<|end|><|start|>assistant", "<|channel|>hmm!<|end|>", THOUGHT.replace("<|start|>", "")],
)
def test_a_good_message_survives_a_malformed_one(harmony, before):
    content, _, made, reason = read(harmony, f"{before}{FINAL}42<|return|>")
    assert (content, made, reason) == ("42", [], "stop")


def test_a_stop_string_matches_only_in_visible_text(harmony):
    output = f"{THOUGHT.replace('Six sevens.', 'I will close with DONE.')}{FINAL}Packed. DONE extra<|return|>"
    assert read(harmony, output, stop=["DONE"]) == ("Packed. ", "I will close with DONE.", [], "stop")


def test_a_response_has_a_reasoning_item_and_then_the_call(harmony):
    request = {"input": QUESTION, "tools": [flat(TOOL)], "extra": harmony.forcing(THOUGHT + HARMONY_CALL)}
    events = [event for event in harmony.server.stream(RESPONSES, **request) if event != "[DONE]"]
    for reply in [harmony.server.respond(**request), events[-1]["response"]]:
        reasoning, call = reply["output"]
        assert (reasoning["type"], reasoning["content"][0]["text"]) == ("reasoning", "Six sevens.")
        assert (call["type"], call["name"], json.loads(call["arguments"])) == ("function_call", *OBAN)
    thought = [event["delta"] for event in events if event["type"] == "response.reasoning_text.delta"]
    assert "".join(thought) == "Six sevens."


def test_tagged_calls_may_come_several_to_a_turn(tagged):
    output = f"Checking.\n{TAGGED_CALL}\n{TAGGED_CALL.replace('Oban', 'Mull')}<|im_end|>"
    content, _, made, reason = read(tagged, output, tools=[TOOL])
    assert (content.strip(), made, reason) == ("Checking.", [OBAN, ("tide", {"port": "Mull"})], "tool_calls")
    assert read(tagged, output, tools=[TOOL], parallel_tool_calls=False)[2] == [OBAN]


def test_with_tool_choice_none_a_tagged_call_is_only_text(tagged):
    assert read(tagged, f"{TAGGED_CALL}<|im_end|>", tools=[TOOL], tool_choice="none") == (TAGGED_CALL, "", [], "stop")


def test_a_call_that_is_cut_short_ends_with_length(chat_format):
    output = HARMONY_CALL if chat_format.is_harmony else TAGGED_CALL
    limit = len(chat_format.encode(output[: output.index("ban")]))
    assert read(chat_format, output, tools=[TOOL], max_tokens=limit)[3] == "length"


def test_characters_forced_in_pieces_arrive_whole(tagged):
    assert read(tagged, "🦀鰯 é\u2028🦀<|im_end|>")[0] == "🦀鰯 é\u2028🦀"


def test_a_failure_in_mid_stream_sends_an_error_event_and_closes(tagged):
    # A forced token that the schema forbids is the guest's fault.
    request = {"messages": QUESTION, "response_format": {"type": "json_object"}, "extra": tagged.forcing('{"a":1]]')}
    assert refusal(tagged.server.post(CHAT, **request), 422)["code"] == "guest_error"
    first, *_, last = (event for event in tagged.server.stream(CHAT, **request) if event != "[DONE]")
    assert first["choices"] and last["error"]["code"] == "guest_error"
