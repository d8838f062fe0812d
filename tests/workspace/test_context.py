"""A prompt that does not fit is refused, unless the request lets it slide; then it keeps its instructions."""

import pytest
from replies import EXACT, engine, error_of, generate, logprobs, prompt_of

from api.exchanges import CHAT, COMPLETIONS, RESPONSES, TOOL, said, user
from support import Server

CONTEXT = 1536
PAGE_TOKENS = 32
# What becomes of evicted text is tested with memory.
SLIDE = {"overflow": "slide", "memory": {"recall": False}}


def numbered(name: str, count: int) -> str:
    """Text in which no two places are alike, at about five tokens a number."""
    return " ".join(f"{name}{number}" for number in range(count)) + "."


# Longer than `kv.keep_first`.
SYSTEM = said("system", numbered("rule", 80))
LONG = numbered("word", 1000)
TURNS = [said(role, numbered(f"{role}{turn}x", 6)) for turn in range(40) for role in ["user", "assistant"]]
ROUTES = {
    CHAT: ("messages", {"messages": [user(LONG)], "max_tokens": 1}),
    COMPLETIONS: ("prompt", {"prompt": LONG, "max_tokens": 1}),
    RESPONSES: ("input", {"input": LONG, "max_output_tokens": 1}),
}


@pytest.fixture(scope="module")
def short(tiny_llama):
    with Server(tiny_llama, EXACT | {"model.context_length": CONTEXT}) as server:
        yield server


@pytest.fixture(scope="module", params=["tiny_gpt_oss", "tiny_qwen2", "tiny_llama"])
def each_format(request):
    with Server(request.getfixturevalue(request.param), EXACT | {"model.context_length": CONTEXT}) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_that_does_not_fit_is_refused_before_any_step(short, route, stream):
    param, fields = ROUTES[route]
    before = engine(short)["prompt_tokens"]
    error = error_of(short.post(route, **fields, stream=stream))
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert str(CONTEXT) in error["message"] and engine(short)["prompt_tokens"] == before


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_can_ask_to_slide(short, route):
    response = short.post(route, **ROUTES[route][1], extra=SLIDE)
    assert response.status_code == 200 and response.json()["extra"]["evicted_tokens"] > CONTEXT


def test_a_request_can_ask_for_an_error_where_the_server_slides(serve, tiny_llama):
    server = serve(tiny_llama, {"model.context_length": CONTEXT, "kv.overflow": "slide"})
    for route, (_, fields) in ROUTES.items():
        assert server.post(route, **fields, extra={"memory": {"recall": False}}).status_code == 200
        assert error_of(server.post(route, **fields, extra={"overflow": "error"}))["code"] == "context_length_exceeded"
    refused = server.post(RESPONSES, **ROUTES[RESPONSES][1], truncation="disabled")
    assert error_of(refused)["code"] == "context_length_exceeded"


def test_truncation_auto_slides_and_is_reported(short):
    reply = short.respond(LONG, max_output_tokens=1, truncation="auto", extra={"memory": {"recall": False}})
    assert reply["truncation"] == "auto" and reply["extra"]["evicted_tokens"] > CONTEXT
    assert short.respond("Hello.", max_output_tokens=1)["truncation"] == "disabled"
    assert error_of(short.post(RESPONSES, input="Hello.", truncation="middle"))["param"] == "truncation"


def test_a_reply_ends_where_the_context_does(short):
    reply = generate(short, prompt_of(CONTEXT - 6), 100)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 6)
    assert reply["extra"]["evicted_tokens"] == 0


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_the_advertised_context_is_what_a_small_pool_holds(serve, request, model):
    server = serve(request.getfixturevalue(model), {"kv.pool_mib": 2})
    context = server.get("/v1/models")["data"][0]["max_model_len"]
    assert context == server.get("/health")["context_length"] <= engine(server)["pages_total"] * PAGE_TOKENS
    for length in [context - 1, context - 40]:
        reply = generate(server, prompt_of(length), 100)
        assert (reply["usage"]["total_tokens"], reply["extra"]["evicted_tokens"]) == (context, 0)
    assert error_of(server.post(COMPLETIONS, prompt=prompt_of(context)))["code"] == "context_length_exceeded"


def steps(server, messages, extra: dict | None = None, **fields) -> tuple[list[float], int]:
    """The logprob of each token of a reply, and how many tokens of its prompt the model read."""
    reply = server.chat(messages, max_tokens=4, extra={"trace": True} | (extra or {}), **fields)
    read = reply["usage"]["prompt_tokens"] - reply["extra"]["evicted_tokens"]
    return [step["logprob"] for step in reply["extra"]["trace"]["steps"]], read


def assert_reads_as_one_of(server, messages, shortenings: list[list[dict]], **fields):
    """`shortenings` run from the shortest up. The slid reply must be that of the one that is as long."""
    slid, read = steps(server, messages, SLIDE, **fields)
    assert CONTEXT / 2 < read < CONTEXT
    for shortened in shortenings:
        direct, length = steps(server, shortened, **fields)
        if length >= read:
            break
    assert (read, slid) == (length, pytest.approx(direct, abs=1e-4))


def test_sliding_keeps_the_system_prompt_and_the_tools_and_drops_whole_turns(each_format):
    last = user("And now?")
    shortenings = [[SYSTEM, *TURNS[-2 * kept :], last] for kept in range(1, 20)]
    assert_reads_as_one_of(each_format, [SYSTEM, *TURNS, last], shortenings, tools=[TOOL])


def test_sliding_through_an_agents_loop_keeps_its_task_and_each_result_with_its_call(each_format):
    def exchange(index: int) -> list[dict]:
        call = {"id": f"c{index}", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
        return [
            said("assistant", None, tool_calls=[call]),
            said("tool", numbered(f"m{index}x", 6), tool_call_id=call["id"]),
        ]

    opening, loop = [SYSTEM, user("Chart the tides.")], [message for index in range(30) for message in exchange(index)]
    shortenings = [opening + loop[-2 * kept :] for kept in range(1, 20)]
    assert_reads_as_one_of(each_format, opening + loop, shortenings, tools=[TOOL])


def test_the_task_stays_when_the_last_call_is_too_long_to_keep(each_format):
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": numbered("x", 3000)}}
    loop = [said("assistant", None, tool_calls=[call]), said("tool", "ok", tool_call_id="c")]
    read = [steps(each_format, [SYSTEM, user(task), *loop], SLIDE)[1] for task in ["Go.", "Go and chart the tides."]]
    assert read[0] < read[1]


def test_an_instruction_in_the_middle_outlasts_the_turns_around_it(each_format):
    later, last = said("system", "Answer in Gaelic."), user("And now?")
    shortenings = [[SYSTEM, later, *TURNS[-2 * kept :], last] for kept in range(1, 20)]
    assert_reads_as_one_of(each_format, [SYSTEM, *TURNS[:4], later, *TURNS[4:], last], shortenings)


def test_a_last_message_that_alone_is_too_long_loses_only_its_middle(each_format):
    def reply(system=SYSTEM["content"], text=LONG):
        return steps(each_format, [said("system", system), *TURNS[:2], user(text)], SLIDE)[0]

    expected = pytest.approx(reply(), abs=1e-5)
    assert reply(text=LONG.replace("word500", "word005")) == expected
    assert reply(text=LONG.replace("word2 ", "word7 ")) != expected
    assert reply(text=LONG.replace("word997", "word799")) != expected
    assert reply(system=SYSTEM["content"].replace("rule78", "rule87")) != expected


def test_a_raw_prompt_that_is_too_long_loses_only_its_middle(short):
    def reply(prompt):
        return logprobs(generate(short, prompt, 4, extra=SLIDE))

    prompt, other = prompt_of(3 * CONTEXT), prompt_of(16, seed=1)
    expected = pytest.approx(reply(prompt), abs=1e-5)
    assert reply(prompt[:CONTEXT] + other + prompt[CONTEXT + 16 :]) == expected
    assert reply(other + prompt[16:]) != expected
    assert reply(prompt[:-20] + other + prompt[-4:]) != expected


def test_instructions_that_leave_no_room_are_refused_rather_than_cut(each_format):
    response = each_format.post(CHAT, messages=[said("system", LONG), user("Hello.")], extra=SLIDE)
    assert error_of(response)["code"] == "context_length_exceeded" and "system prompt" in error_of(response)["message"]


def test_a_reply_that_slides_does_not_evict_a_system_prompt_longer_than_the_window(serve, tiny_llama):
    server, messages = serve(tiny_llama, {"kv.window": 256}), [SYSTEM, user("Hello.")]
    reply = server.chat(messages, max_tokens=400, ignore_eos=True, extra=SLIDE)
    usage, evicted = reply["usage"], reply["extra"]["evicted_tokens"]
    assert evicted > 0 and usage["total_tokens"] - evicted > usage["prompt_tokens"] > 256
