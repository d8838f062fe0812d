"""What each chunk holds, and where text may be cut."""

import pytest
from exchanges import CHAT, COMPLETIONS, choices, content, finish_reasons, joined, refusal, user

from support import vocabulary


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_usage_has_a_chunk_of_its_own_and_only_on_request(tiny_server, route):
    request = {"max_tokens": 6} | ({"messages": [user("Name a colour.")]} if route == CHAT else {"prompt": "Colours:"})
    *_, finish, last, done = tiny_server.stream(route, **request, stream_options={"include_usage": True})
    assert finish["choices"][0]["finish_reason"] and last["choices"] == [] and done == "[DONE]"
    usage = tiny_server.post(route, **request).json()["usage"]
    for count in ["prompt_tokens", "completion_tokens", "total_tokens"]:
        assert last["usage"][count] == usage[count]
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in tiny_server.stream(route, **request)[:-1])


@pytest.mark.parametrize(
    "limits", [{"max_completion_tokens": 5}, {"max_completion_tokens": 5, "max_tokens": 5}, {"max_tokens": 5}], ids=str
)
def test_either_token_limit_is_honoured(smollm2_server, limits):
    reply = smollm2_server.chat("List forty rivers.", **limits)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (5, "length")


def test_the_start_of_a_stop_string_that_spans_tokens_never_leaks(smollm2_server):
    request = {"messages": [user("Describe a harbour.")], "max_tokens": 24}
    smollm2_server.chat(**request)  # So that the replies compared all start from the same cached prefix.
    text = content(smollm2_server.chat(**request))
    words = text.split(" ")
    first, second = next(pair for pair in zip(words[2:], words[3:], strict=False) if min(map(len, pair)) > 3)
    stop = f"{first[len(first) // 2 :]} {second[: len(second) // 2]}"
    expected = text[: text.index(stop)]

    reply, events = smollm2_server.chat(**request, stop=stop), smollm2_server.stream(CHAT, **request, stop=stop)
    assert (content(reply), reply["choices"][0]["finish_reason"]) == (expected, "stop")
    assert (joined(events), finish_reasons(events)) == (expected, ["stop"])


def test_text_held_back_for_a_stop_string_is_released_at_the_end(tiny_server):
    letter = vocabulary.chatml().id("a")
    events = tiny_server.stream(COMPLETIONS, prompt="x", logit_bias={letter: 100}, stop="aaaa", max_tokens=3)
    assert (joined(events, "text"), finish_reasons(events)) == ("aaa", ["length"])


def test_a_character_is_never_split_between_chunks(smollm2_server):
    texts = []
    for limit in range(1, 13):
        request = {"prompt": "🦀鰯🦀鰯🦀鰯🦀鰯", "max_tokens": limit}
        texts.append(smollm2_server.complete(**request)["choices"][0]["text"])
        assert joined(smollm2_server.stream(COMPLETIONS, **request), "text") == texts[-1]
        assert "\ufffd" not in texts[-1][:-1]
    assert "🦀" in texts[-1] and any(text.endswith("\ufffd") for text in texts)


@pytest.mark.parametrize(("ending", "reason"), [({"max_tokens": 1}, "length"), ({"stop": "a"}, "stop")])
def test_the_shortest_stream_has_a_role_and_one_finish_reason(tiny_server, ending, reason):
    bias = {vocabulary.chatml().id("a"): 100}
    events = tiny_server.stream(CHAT, messages=[user("Count to fifty.")], logit_bias=bias, **ending)
    assert choices(events)[0]["delta"]["role"] == "assistant"
    assert finish_reasons(events) == [reason]


@pytest.mark.parametrize(("field", "value"), [("n", 0), ("top_p", -3)])
def test_a_bad_streamed_request_is_refused_before_any_event(tiny_server, field, value):
    assert refusal(tiny_server.post(CHAT, messages=[user("Hello.")], stream=True, **{field: value}))["param"] == field


def test_streamed_logprobs_join_into_the_unstreamed_ones(tiny_server):
    request = {"messages": [user("Hi")], "max_tokens": 8, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    whole = tiny_server.chat(**request)["choices"][0]["logprobs"]["content"]
    parts = [choice["logprobs"] for choice in choices(tiny_server.stream(CHAT, **request)) if choice.get("logprobs")]
    assert [entry["bytes"] for part in parts for entry in part["content"]] == [entry["bytes"] for entry in whole]
