"""A guest sees which part of a reply a token is, and can refuse a call before the client has any of it."""

import re

import pytest
from probing import link

from api.exchanges import CHAT, RESPONSES, calls, choices, content, finish_reasons, function, user
from support import Server, vocabulary

TOOLS = [function("read", path={"type": "string"}), function("erase", path={"type": "string"})]
GUARD = {"name": "call-guard", "options": {"deny": [{"name": "erase", "arguments": {"path": "/vault.*"}}]}}
ENDS = {"tagged": "<|im_end|>", "harmony": "<|call|>"}


def says(markup: str, **script) -> dict:
    """A guest that forces this text, in which special tokens stand by name."""
    parts = [part for part in re.split(r"(<\|\w+\|>)", markup) if part]
    return link(start=[{"mark" if part.startswith("<|") else "say": part} for part in parts], **script)


def call(syntax: str, name: str, path: str) -> str:
    if syntax == "harmony":
        return f'<|channel|>commentary to=functions.{name}<|message|>{{"path": "{path}"}}'
    return f'<tool_call>{{"name": "{name}", "arguments": {{"path": "{path}"}}}}</tool_call>'


def request(*controllers, **fields) -> dict:
    extra = {"controller": list(controllers), "trace": True}
    return {"messages": [user("Tidy up.")], "tools": TOOLS, "max_tokens": 400, "extra": extra} | fields


@pytest.fixture(scope="module", params=ENDS)
def syntax(request):
    return request.param


@pytest.fixture(scope="module")
def server(syntax, tiny_qwen2, tiny_gpt_oss, probe):
    keys = [{"key": "free", "tenant": "free"}, {"key": "guarded", "tenant": "guarded"}]
    config = {"server": {"api_keys": keys}, "tenants": {"guarded": {"required": [GUARD]}}}
    model = tiny_gpt_oss if syntax == "harmony" else tiny_qwen2
    with Server(model, config=config, guests=[probe], api_key="free") as server:
        yield server


def guarded(server, fields: dict, route=CHAT):
    response = server.http.post(route, json=fields, headers={"Authorization": "Bearer guarded"})
    assert response.status_code == 200, response.text
    return response


def test_a_guest_is_told_the_section_of_each_token(server, syntax):
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|end|>"
    opening = f"{thought}<|start|>assistant" if syntax == "harmony" else "Yes."
    script = says(
        opening + call(syntax, "read", "/a") + ENDS[syntax], steps=[[step, "sections"] for step in range(300)]
    )
    trace = server.chat(**request(script))["extra"]["trace"]
    texts = {}
    for step, note in zip(trace["steps"], trace["notes"], strict=False):
        texts[note["value"][0]] = texts.get(note["value"][0], "") + step["text"]
    assert (texts["Content"], texts["Arguments"].strip()) == ("Yes.", '{"path": "/a"}')
    assert texts.get("Reasoning") == ("hm" if syntax == "harmony" else None)


def test_a_call_that_passes_is_sent_as_it_would_have_been(server, syntax):
    script = says(call(syntax, "erase", "/tmp") + ENDS[syntax])
    for reply in (server.chat(**request(script, GUARD)), guarded(server, request(script)).json()):
        assert calls(reply["choices"][0]["message"]) == [("erase", {"path": "/tmp"})]
        assert reply["choices"][0]["finish_reason"] == "tool_calls"


def test_no_part_of_a_refused_call_is_sent(server, syntax):
    fields = request(says(call(syntax, "erase", "/vault") + ENDS[syntax]), GUARD)
    reply = server.chat(**fields)
    assert (calls(reply["choices"][0]["message"]), reply["choices"][0]["finish_reason"]) == ([], "stop")
    assert reply["extra"]["halt_reason"] == "call-guard: refused a call of `erase`: it matches `deny`"
    assert reply["usage"]["completion_tokens"] == len(reply["extra"]["trace"]["steps"])
    events = server.stream(CHAT, **fields)
    assert not any(choice["delta"].get("tool_calls") for choice in choices(events))
    assert finish_reasons(events) == ["stop"]


def test_a_message_takes_its_place(server, syntax):
    guard = {"name": "call-guard", "options": {"allow": ["read"], "message": "I may only read."}}
    reply = server.chat(**request(says(call(syntax, "erase", "/tmp") + ENDS[syntax]), guard))
    assert (content(reply), calls(reply["choices"][0]["message"])) == ("I may only read.", [])


def test_the_calls_before_it_stand(server, syntax):
    between = "<|end|><|start|>assistant" if syntax == "harmony" else "\n"
    markup = between.join(call(syntax, *each) for each in [("read", "/a"), ("erase", "/vault"), ("read", "/b")])
    choice = server.chat(**request(says(markup + ENDS[syntax]), GUARD))["choices"][0]
    assert (calls(choice["message"]), choice["finish_reason"]) == ([("read", {"path": "/a"})], "tool_calls")


def test_nothing_gets_a_call_past_a_required_guard(server, syntax):
    markup = call(syntax, "erase", "/vault") + ENDS[syntax]
    length = len(server.chat(**request(says(markup)))["extra"]["trace"]["steps"])
    ways = [request(says(markup), "beam"), request(says(markup), "best-of"), request(says(markup), n=2)]
    ways += [request(says(markup), stream=True), request(says(markup), ignore_eos=True, max_tokens=length)]
    ways += [request(says(markup.replace("<|message|>", " ")))]
    for cut in range(length - 16, length + 1):
        ways += [request(says(markup), max_tokens=cut), request(says(markup, steps=[[cut - 1, {"halt": "now"}]]))]
    for fields in ways:
        response = guarded(server, fields)
        assert '"function"' not in response.text
        if not fields.get("stream"):
            extra = response.json()["extra"]
            for choice in extra.get("choices", [extra]):
                assert not re.search("/v|erase", "".join(step["text"] for step in choice["trace"]["steps"]))

    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    fields = {"input": "Tidy up.", "tools": tools, "extra": {"controller": says(markup)}}
    assert "function_call" in server.post(RESPONSES, **fields).text
    assert "function_call" not in guarded(server, fields, RESPONSES).text
    assert 'guest="call-guard",action="refuse"' in server.http.get("/metrics").text


def test_a_required_call_that_is_refused_leaves_the_reply_incomplete(server, syntax):
    tool = function("erase")
    tool["function"] |= {"strict": True, "parameters": tool["function"]["parameters"] | {"additionalProperties": False}}
    guard = {"name": "call-guard", "options": {"allow": []}}
    hurry = {vocabulary.harmony().id("<|end|>"): 100} if syntax == "harmony" else {}
    reply = server.chat(**request(guard, tools=[tool], tool_choice="required", logit_bias=hurry))
    assert reply["extra"]["halt_reason"] and reply["choices"][0]["finish_reason"] == "length"
