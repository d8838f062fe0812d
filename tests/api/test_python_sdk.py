"""The stock `openai` client, on real weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from exchanges import OBAN_TOOL, flat, user
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    city: Literal["Paris", "Lyon"]
    coastal: bool


@pytest.fixture
def client(smollm2_server):
    return smollm2_server.openai


@pytest.fixture
def greedy(smollm2_server):
    return {"model": smollm2_server.model, "temperature": 0}


def test_a_chat_reply_is_the_same_streamed_or_not(client, greedy):
    request = greedy | {"messages": [user(QUESTION)], "max_tokens": 40}
    reply = client.chat.completions.create(**request)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert "Paris" in reply.choices[0].message.content
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens

    chunks = list(client.chat.completions.create(**request, stream=True))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_built_in_guest_changes_its_own_reply_and_no_other(client, greedy):
    def ask(extra):
        # One sentence. What follows it is a near tie, which a batch's rounding can tip.
        request = greedy | {"messages": [user(QUESTION)], "max_tokens": 7, "extra_body": {"extra": extra}}
        return client.chat.completions.create(**request).choices[0].message.content

    plain = ask({})
    ban = {"controller": {"name": "phrase-ban", "options": {"phrases": ["Paris"]}}}
    with ThreadPoolExecutor(3) as pool:
        before, banned, after = pool.map(ask, [{}, ban, {}])
    assert "Paris" in plain and before == after == plain
    assert banned and "Paris" not in banned


def test_a_completion_is_the_same_streamed_or_not(client, greedy):
    request = greedy | {"prompt": "1, 2, 3, 4,", "max_tokens": 6}
    reply = client.completions.create(**request)
    openai.types.Completion.model_validate(reply.to_dict())
    assert reply.choices[0].text.startswith(" 5, 6")
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_a_response_is_the_same_streamed_or_not(client, greedy):
    # Whether the model stops after one sentence is a close call, so its end-of-turn token gets a nudge.
    request = greedy | {"input": QUESTION, "max_output_tokens": 60, "extra_body": {"logit_bias": {"2": 3}}}
    reply = client.responses.create(**request)
    assert reply.status == "completed" and "Paris" in reply.output_text
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens

    with client.responses.stream(**request) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == reply.output_text
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == reply.output_text


def test_a_response_that_runs_out_of_tokens_is_incomplete(client, greedy):
    reply = client.responses.create(**greedy, input="List forty rivers.", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_replies_parse_into_a_pydantic_model(client, greedy):
    chat = client.chat.completions.parse(**greedy, messages=[user(QUESTION)], response_format=Capital, max_tokens=80)
    assert isinstance(chat.choices[0].message.parsed, Capital)
    response = client.responses.parse(**greedy, input=QUESTION, text_format=Capital, max_output_tokens=80)
    assert isinstance(response.output_parsed, Capital)


def test_the_stream_helper_assembles_a_call_that_can_be_sent_back(client, greedy):
    messages, request = [user("Tide at Oban?")], greedy | {"tools": [OBAN_TOOL], "max_tokens": 60}
    once = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, **once, messages=messages) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "tide")
    assert json.loads(call.function.arguments) == {"port": "Oban"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "2.1 m"}]
    assert client.chat.completions.create(**request, messages=messages, tool_choice="none").choices[0].message.content


def test_a_streamed_response_holds_a_call_that_can_be_sent_back(client, greedy):
    items, request = [user("Tide at Oban?")], greedy | {"tools": [flat(OBAN_TOOL)], "max_output_tokens": 60}
    with client.responses.stream(**request, input=items, tool_choice={"type": "function", "name": "tide"}) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.arguments) == ("function_call", "tide", "".join(pieces))

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "2.1 m"}]
    assert client.responses.create(**request, input=items, tool_choice="none").output_text


def test_models_are_listed_and_errors_become_the_clients_exceptions(client, greedy):
    assert [model.id for model in client.models.list()] == [greedy["model"]]
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**greedy, messages=[user("Hello.")], top_p=-3)
    assert caught.value.param == "top_p"
