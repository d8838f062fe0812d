"""/v1/messages, through Anthropic's own SDK."""

import json
import re
from uuid import uuid4

import anthropic
import pytest
from exchanges import TOOL, said, tool_exchange, user

MESSAGES = "/v1/messages"
TIDE = {"name": "tide", "description": "Tide height.", "input_schema": TOOL["function"]["parameters"]}
PORT = {"type": "object", "properties": {"port": {"enum": ["Oban"]}}, "required": ["port"]}
PORT |= {"additionalProperties": False}
THOUGHT = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def client(server, **key) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **(key or {"api_key": "unused"}))


def text(words: str) -> dict:
    return {"type": "text", "text": words}


def exchange(*after, **result) -> list[dict]:
    call = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Oban"}}
    thought = {"type": "thinking", "thinking": "Look.", "signature": ""}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "2.1 m"} | result
    return [user("Tide at Oban?"), said("assistant", [thought, call]), user([result, *after])]


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    def send(server, extra=None, **fields):
        fields = {"model": "any", "max_tokens": 200, "messages": [user("Tide at Oban?")]} | fields
        fields["extra_body"] = {"extra": extra, "temperature": 0}
        if request.param == "whole":
            return client(server).messages.create(**fields)
        with client(server).messages.stream(**fields) as stream:
            return stream.get_final_message()

    return send


def test_a_reply_is_the_chat_routes(tiny_server, create):
    chat = tiny_server.chat([said("system", "Be brief."), user("Tide at Oban?")], max_tokens=12)
    reply = create(tiny_server, system="Be brief.", max_tokens=12)
    assert [block.text for block in reply.content] == [chat["choices"][0]["message"]["content"]]
    assert (reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens) == ("max_tokens", None, 12)
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == chat["usage"]["prompt_tokens"]


def test_thinking_is_shown_only_if_it_is_asked_for(harmony, create):
    extra = harmony.forcing(THOUGHT + "<|channel|>final<|message|>High.<|return|>")
    reply = create(harmony.server, extra, thinking={"type": "adaptive"})
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == ("Look it up.", "High.", "end_turn")
    for fields in ({}, {"thinking": {"type": "adaptive", "display": "omitted"}}):
        assert [block.text for block in create(harmony.server, extra, **fields).content] == ["High."]


def test_text_and_two_calls_are_three_blocks(tagged, create):
    calls = [json.dumps({"name": "tide", "arguments": {"port": port}}) for port in ("Oban", "Wick")]
    markup = "Checking." + "".join(f"<tool_call>{call}</tool_call>" for call in calls) + "<|im_end|>"
    reply = create(tagged.server, tagged.forcing(markup), tools=[TIDE])
    first, *uses = reply.content
    assert (first.text, reply.stop_reason) == ("Checking.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("tide", {"port": "Oban"}), ("tide", {"port": "Wick"})]
    assert uses[0].id != uses[1].id


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "tide"}]
)
def test_a_call_can_be_required(own_tools, create, choice):
    reply = create(own_tools.server, tools=[TIDE | {"input_schema": PORT, "strict": True}], tool_choice=choice)
    assert [(block.name, block.input) for block in reply.content] == [("tide", {"port": "Oban"})]


def test_a_schema_is_enforced(tiny_server, create):
    reply = create(tiny_server, output_config={"format": {"type": "json_schema", "schema": PORT}})
    assert json.loads(reply.content[0].text) == {"port": "Oban"}


def test_the_stop_sequence_that_matched_is_named(generic_tools, create):
    reply = create(generic_tools.server, generic_tools.forcing("High. END Low."), stop_sequences=["Low", "END"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("High. ", "stop_sequence", "END")


@pytest.mark.parametrize("arguments", ['{"port": "Oban", "day": "Mon', "[1]", "{port: Oban}"])
def test_arguments_that_are_no_object_are_wrapped(harmony, create, arguments):
    extra = harmony.forcing(f"<|channel|>commentary to=functions.tide<|message|>{arguments}<|call|>")
    assert create(harmony.server, extra, tools=[TIDE]).content[0].input == {"INVALID_JSON": arguments}


def test_a_count_takes_a_finished_turn_and_only_the_billing_line_is_left_out(tiny_server):
    def count(system):
        messages = [user("Hi."), said("assistant", "Hello.")]
        return client(tiny_server).messages.count_tokens(model="any", system=system, messages=messages).input_tokens

    assert count("x-anthropic-billing-header: cch=1\nBe brief.") == count("Be brief.") > count("Be")


def test_a_request_of_claude_codes_shape_has_the_chat_routes_prompt(chat_format):
    server, salt = chat_format.server, uuid4().hex
    system = [text("x-anthropic-billing-header: cch=1"), text("One."), text("Two.") | {"cache_control": {}}]
    history = [*exchange(text("And Wick?"), content=[text("2.1 m")]), said("system", "Be brief.")]
    fields = {"system": system, "messages": history, "tools": [TIDE | {"defer_loading": True}]}
    fields |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}, "metadata": {"user_id": "u"}}
    twin = [said("system", "One.\n\nTwo."), *tool_exchange(reasoning="Look."), user("And Wick?"), history[-1]]
    traced = {"max_tokens": 3, "cache_salt": salt, "extra": {"trace": True}}
    chat = server.chat(twin, tools=[TOOL], reasoning_effort="high", **traced)
    reply = server.post(f"{MESSAGES}?beta=true", **fields, **traced).json()
    steps = [[(step["token"], step["logprob"]) for step in it["extra"]["trace"]["steps"]] for it in (chat, reply)]
    assert steps[0] == steps[1]
    assert reply["usage"]["cache_read_input_tokens"] > reply["usage"]["input_tokens"] > 0
    counted = server.post(f"{MESSAGES}/count_tokens", **fields).json()
    assert counted == {"input_tokens": chat["usage"]["prompt_tokens"]}


def test_an_image_in_a_result_becomes_a_line_and_a_warning(own_tools):
    def run(**result):
        return own_tools.server.post(MESSAGES, messages=exchange(**result), tools=[TIDE], max_tokens=8).json()

    reply = run(content=[text("See:"), IMAGE], is_error=True)
    plain = run(content="Error: See:\n\n[The tool also returned a block of type image, which cannot be shown.]")
    assert reply["content"] == plain["content"] and "warnings" not in plain["extra"]
    assert [warning["code"] for warning in reply["extra"]["warnings"]] == ["result_not_text"]


@pytest.mark.parametrize("length", [9_000, 100_000])
def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for_and_can_be_counted(tiny_server, length):
    fields = {"model": "any", "messages": [user("~" * length)]}
    with pytest.raises(anthropic.BadRequestError) as refused:
        client(tiny_server).messages.create(max_tokens=1, **fields)
    found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", refused.value.body["error"]["message"])
    assert client(tiny_server).messages.count_tokens(**fields).input_tokens >= int(found[1]) > int(found[2]) == 8191


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [user([IMAGE])]}, "messages[0].content[0].type"),
        ({"messages": exchange()[:2]}, "messages"),
        ({"messages": [said("tool", "Hi.")]}, "messages[0].role"),
        ({"messages": exchange(tool_use_id="other")}, "messages"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [TIDE | {"name": "a b"}]}, "tools[0].name"),
        ({"thinking": {"type": "hard"}}, "thinking.type"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"output_format": {"type": "json_schema"}}, "output_format"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_the_field(tiny_server, fields, param):
    response = tiny_server.post(MESSAGES, **{"messages": [user("Hi.")]} | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert (response.json()["error"]["type"], response.json()["error"]["param"]) == ("invalid_request_error", param)


def test_the_other_routes_ignore_the_fields_that_this_one_refuses(tiny_server):
    reply = tiny_server.chat("Hi.", max_tokens=1, mcp_servers=[{"name": "a"}], output_format="text")
    assert reply["extra"]["ignored_fields"] == ["mcp_servers", "output_format"]


def test_a_failure_in_a_stream_is_an_error_event(generic_tools):
    extra = {"controller": {"name": "probe", "options": {"steps": [[2, {"withhold": 1}]]}}}
    events = generic_tools.server.stream(MESSAGES, messages=[user("Hi.")], max_tokens=9, extra=extra)
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "error")
    assert events[-1]["error"]["code"] == "guest_error"


def test_either_header_carries_a_key_and_required_guests_and_memory_apply(serve, tiny_llama):
    ban = {"name": "phrase-ban", "options": {"phrases": ["qq"]}}
    config = {"server": {"api_keys": ["secret"]}, "guests": {"required": ban}}
    server = serve(tiny_llama, config=config, api_key="secret")
    fields = {"model": "any", "max_tokens": 8, "messages": [user("My boat is called Petrel.")]}
    fields["extra_body"] = {"logit_bias": {ord("q") - ord("!"): 100}}
    fields["extra_headers"] = {"X-Memory-Namespace": "boats"}
    both = {"auth_token": "unused", "default_headers": {"X-Api-Key": "secret"}}
    for key in ({"api_key": "secret"}, {"auth_token": "secret"}, both):
        words = client(server, **key).messages.create(**fields).content[0].text
        assert "q" in words and "qq" not in words
    assert "Petrel" in json.dumps(server.get("/v1/memory/boats"))
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client(server, api_key="wrong").messages.count_tokens(model="any", messages=fields["messages"])
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
