"""JavaScript writes half of a surrogate pair when it cuts a string inside an emoji."""

import json

import pytest
from exchanges import CALL, CHAT, COMPLETIONS, RESPONSES, TOOL, said, tool_exchange, user

CUT, MENDED = "ok \ud83d [cut]", "ok \ufffd [cut]"


def with_arguments(text: str) -> list[dict]:
    call = CALL | {"function": {"name": "tide", "arguments": json.dumps({"port": text})}}
    return tool_exchange(tool_calls=[call])


def as_items(text: str) -> list[dict]:
    call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    return [user("Tide at Oban?"), call, {"type": "function_call_output", "call_id": "c1", "output": text}]


def post(server, route: str, **fields) -> dict:
    response = server.http.post(route, content=json.dumps(fields), headers={"Content-Type": "application/json"})
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_qwen2"])
def test_in_a_tools_result_or_arguments_it_is_a_replacement_character(serve, request, model):
    server = serve(request.getfixturevalue(model))

    def prompt(messages):
        later = [*messages, said("assistant", "It is high."), user("Thanks.")]
        return post(server, CHAT, messages=later, tools=[TOOL], max_tokens=1, return_token_ids=True)["prompt_token_ids"]

    for exchange in [tool_exchange, with_arguments]:
        assert prompt(exchange(CUT)) == prompt(exchange(MENDED)) != prompt(exchange("ok  [cut]"))


def test_a_response_reads_it_alike(tiny_server):
    cut, mended = (post(tiny_server, RESPONSES, input=as_items(text), max_output_tokens=1) for text in [CUT, MENDED])
    assert cut["usage"]["input_tokens"] == mended["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a\ud83d", "a\ufffd"), ("\ude00a", "\ufffda"), ("\ud83d😀\ude00", "\ufffd😀\ufffd"), (r"\ud83d", r"\ud83d")],
    ids=["first-half", "second-half", "around-a-whole-one", "only-spelt"],
)
def test_only_a_half_without_its_partner_is_replaced(tiny_server, sent, read):
    assert post(tiny_server, COMPLETIONS, prompt=sent, echo=True, max_tokens=0)["choices"][0]["text"] == read
