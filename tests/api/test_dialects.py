"""Each family's own reasoning and calls, with its real template around a tiny model."""

import copy
import json
import re
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest
from exchanges import OBAN_TOOL, TOOL, calls, function, prompt_ids, said, user
from test_model_output import OBAN, QUESTION, TAGGED_CALL, read
from transformers import AutoTokenizer

from support import Server, tiny
from support.paths import TOOLS, required
from support.vocabulary import ByteLevel

CHATML = "<|im_end|> <|endoftext|> <|im_start|> <tool_call> </tool_call>"
LLAMA = "<|eot_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
MISTRAL = "</s> <s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]"
GEMMA = '<turn|> <bos> <|turn> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|>'
EXAMPLE = r"{\"name\": <function-name>, \"arguments\": <args-json-object>}"
# A template, and the special tokens: EOS, BOS and the rest. QwQ's tags are left as plain text.
FAMILIES = {
    "qwen2.5": ("Qwen-Qwen2.5-7B-Instruct", CHATML),
    "qwen3": ("Qwen-Qwen3-0.6B", f"{CHATML} <think> </think>"),
    "qwq": ("Qwen-QwQ-32B", CHATML),
    "qwen3.5": ("Qwen3.5-4B", f"{CHATML} <think> </think>"),
    "coder": ("Qwen3-Coder", CHATML),
    "gemma4": ("google-gemma-4-31B-it", f"{GEMMA} <|tool_response> <tool_response|>"),
    "llama": ("meta-llama-Llama-3.1-8B-Instruct", LLAMA),
    "nemo": ("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL),
    "small": ("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL),
    "ministral": ("mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL),
}
THOUGHTS = {
    "qwen3": "<think>\nSix < 7.\n</think>\n\n",
    "qwq": "Six < 7.\n</think>\n\n",
    "qwen3.5": "Six < 7.\n</think>\n\n",
    "ministral": "[THINK]Six < 7.[/THINK]",
}
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n</tool_call>"
GEMMA_CALL = '<|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|>'
GEMMA_THOUGHT = "<|channel>thought\nSix < 7.\n<channel|>"
LISTED_CALL = '{"name": "tide", "arguments": {"port": "Oban"}, "id": "abcDEF123"}'
TWO_CALLS = {
    "qwen3": f"{TAGGED_CALL}\n{TAGGED_CALL}",
    "qwen3.5": f"{XML_CALL}\n{XML_CALL}",
    "gemma4": GEMMA_CALL * 2,
    "llama": "<|python_tag|>" + "; ".join(['{"name": "tide", "parameters": {"port": "Oban"}}'] * 2),
    "nemo": f"[TOOL_CALLS][{LISTED_CALL}, {LISTED_CALL}]",
    "small": '[TOOL_CALLS]tide[CALL_ID]abcDEF123[ARGS]{"port": "Oban"}' * 2,
    "ministral": '[TOOL_CALLS]tide[ARGS]{"port": "Oban"}' * 2,
}
BRIEF = said("system", "Be brief.")


class Family:
    def __init__(self, name: str, folder):
        file, specials = FAMILIES[name]
        source = required(TOOLS / "llama-convert/models/templates" / f"{file}.jinja").read_text()
        # llama.cpp's copy of QwQ's template expects the variable to be set.
        self.template = source.replace("if not enable_thinking", "if enable_thinking is false")
        self.eos, bos, *_ = specials = specials.split()
        served = self.template.replace(EXAMPLE, f"{{{EXAMPLE}}}") if name == "qwen2.5" else self.template
        assert (served != self.template) == (name == "qwen2.5")
        stops = [name for name in specials if name in (self.eos, "<|tool_response>")]
        fields = dict(rows=1024, bos=bos, eos=self.eos, stops=stops, pre="qwen2", template=served)
        self.folder = tiny.around(ByteLevel.of_o200k(1000, specials, **fields)).save(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def forcing(self, markup: str) -> dict:
        tokens = self.tokenizer.encode(markup, add_special_tokens=False)
        return {"controller": {"name": "probe", "options": {"start": [{"force": tokens}]}}}

    def expected(self, messages, **options) -> list[int]:
        messages = copy.deepcopy(messages)
        for call in (call for message in messages for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options |= {"chat_template": self.template, "add_generation_prompt": True, "return_dict": False}
        return self.tokenizer.apply_chat_template(messages, **options)


@pytest.fixture(scope="module")
def family(tmp_path_factory, probe):
    with ExitStack() as stack:

        @cache
        def start(name: str) -> Family:
            model = Family(name, tmp_path_factory.mktemp("dialect"))
            model.server = stack.enter_context(Server(model.folder, guests=[probe]))
            return model

        yield start


def calling(*ids: str, **fields) -> dict:
    made = [{"name": "tide", "arguments": json.dumps({"port": f"Port {id[-1]}"})} for id in ids]
    listed = [{"id": id, "type": "function", "function": call} for id, call in zip(ids, made, strict=True)]
    return said("assistant", "", tool_calls=listed, **fields)


def result(id: str) -> dict:
    return said("tool", f"Height {id[-1]}", tool_call_id=id)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loops_prompt_equals_transformers(family, name):
    model, messages = family(name), [BRIEF, *QUESTION, calling("abcDEF123"), result("abcDEF123")]
    assert prompt_ids(model.server, messages, tools=[TOOL]) == model.expected(messages, tools=[TOOL])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("strict", [True, False])
def test_a_tool_that_says_whether_it_is_strict_is_shown_as_transformers_shows_it(family, name, strict):
    model, messages = family(name), [BRIEF, *QUESTION]
    tools = [TOOL | {"function": TOOL["function"] | {"strict": strict}}]
    assert prompt_ids(model.server, messages, tools=tools) == model.expected(messages, tools=tools)


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_not_content(family, name):
    model = family(name)
    assert read(model, f"{THOUGHTS[name]}42{model.eos}", stop=["Six"]) == ("42", "Six < 7.", [], "stop")


def test_a_tag_after_the_answer_has_begun_opens_no_reasoning(family):
    assert read(family("ministral"), "4[THINK]2</s>") == ("42", "", [], "stop")


def test_a_template_without_the_tag_leaves_it_in_content(family):
    assert read(family("qwen2.5"), "<think>a</think>b<|im_end|>") == ("<think>a</think>b", "", [], "stop")


@pytest.mark.parametrize("name", ["qwen3", "qwq", "qwen3.5"])
def test_reasoning_can_be_turned_off(family, name):
    model = family(name)
    for fields in [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]:
        assert prompt_ids(model.server, QUESTION, **fields) == model.expected(QUESTION, enable_thinking=False)
        assert read(model, "42<|im_end|>", **fields) == ("42", "", [], "stop")


def test_anthropics_disabled_thinking_turns_it_off(family):
    model = family("qwq")
    request = {"messages": QUESTION, "max_tokens": 9, "extra": model.forcing("42<|im_end|>")}
    reply = model.server.post("/v1/messages", **request, thinking={"type": "disabled"}).json()
    assert [block["text"] for block in reply["content"]] == ["42"]


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_free_before_a_constrained_answer_or_call(family, name):
    model = family(name)
    schema = {"type": "json_schema", "json_schema": {"name": "port", "schema": {"enum": ["Oban"]}}}
    assert read(model, THOUGHTS[name], response_format=schema) == ('"Oban"', "Six < 7.", [], "stop")
    fields = {"tools": [OBAN_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    assert read(model, THOUGHTS[name], **fields, temperature=0) == ("", "Six < 7.", [OBAN], "tool_calls")


@pytest.mark.parametrize("name", ["qwq", "qwen3.5"])
def test_a_budget_ends_the_reasoning(family, name):
    extra = {"controller": {"name": "reasoning-budget", "options": {"tokens": 4}}}
    fields = {"max_tokens": 60, "temperature": 0, "structured_outputs": {"choice": ["Oban"]}}
    reply = family(name).server.chat(QUESTION, extra=extra, **fields)
    assert reply["choices"][0]["message"]["content"] == "Oban"
    assert 4 <= reply["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 8


def test_reasoning_is_rendered_back(family):
    messages = [BRIEF, *QUESTION, calling("abcDEF123", reasoning_content="Look it up."), result("abcDEF123")]
    qwen, mistral = family("qwen3"), family("ministral")
    assert prompt_ids(qwen.server, messages) == qwen.expected(messages)
    blocks = copy.deepcopy(messages)
    blocks[2]["content"] = [{"type": "thinking", "thinking": "Look it up."}]
    assert prompt_ids(mistral.server, messages) == mistral.expected(blocks)
    inline = [*QUESTION, said("assistant", f"{THOUGHTS['qwen3']}42"), user("Sure?")]
    assert prompt_ids(qwen.server, inline) == qwen.expected(inline)


def test_a_users_tags_stay_text(family):
    model = family("qwen3")
    tokens = prompt_ids(model.server, [user("<think>a</think>")])
    assert "<think>a</think>" in model.tokenizer.decode(tokens)
    assert not set(model.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])) & set(tokens)


@pytest.mark.parametrize("name", TWO_CALLS)
def test_native_calls_are_read(family, name):
    model = family(name)
    output, fields = THOUGHTS.get(name, "") + TWO_CALLS[name] + model.eos, {"messages": [BRIEF, *QUESTION]}
    content, _, made, reason = read(model, output, tools=[TOOL], **fields)
    assert (content, made, reason) == ("", [OBAN, OBAN], "tool_calls")
    assert read(model, output, tools=[TOOL], parallel_tool_calls=False, **fields)[2] == [OBAN]


@pytest.mark.parametrize("name", ["llama", "nemo", "small"])
def test_a_named_tool_is_called_in_the_native_format(family, name):
    model, choice = family(name), {"type": "function", "function": {"name": "tide"}}
    fields = {"tools": [OBAN_TOOL], "tool_choice": choice, "max_tokens": 200, "return_token_ids": True}
    (reply,) = model.server.chat([BRIEF, *QUESTION], **fields)["choices"]
    assert calls(reply["message"]) == [OBAN]
    assert ('"parameters"' if name == "llama" else "[TOOL_CALLS]") in model.tokenizer.decode(reply["token_ids"])


PLAN = function(
    "plan",
    "Plans a trip.",
    port={"type": ["string", "null"], "maxLength": 4},
    _days={"type": "integer", "minimum": 1, "maximum": 9},
    Stops={"type": "array", "items": {"type": "string", "enum": ["Oban", "1"]}, "minItems": 1, "maxItems": 2},
)


def planning(**arguments) -> list[dict]:
    call = {"id": "c1", "type": "function", "function": {"name": "plan", "arguments": json.dumps(arguments)}}
    return [*QUESTION, said("assistant", "", tool_calls=[call]), result("c1")]


@pytest.mark.parametrize("name", ["qwen3.5", "coder", "gemma4"])
def test_arguments_of_every_type_are_rendered_back_as_transformers_does(family, name):
    model, messages = family(name), planning(port=None, _days=1e-7, Stops=["Oban", {"late": True}])
    sent = prompt_ids(model.server, messages, tools=[PLAN], tool_choice="required")
    assert sent == model.expected(messages, tools=[PLAN])


@pytest.mark.parametrize(
    ("name", "head"), [("qwen3.5", "<function=plan>"), ("coder", "<function=plan>"), ("gemma4", "call:plan{")]
)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "plan"}}])
def test_an_enforced_call_that_is_not_json_fits_its_schema(family, name, head, choice):
    model = family(name)
    fields = {"tools": [PLAN], "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    for reply in model.server.chat(QUESTION, **fields, n=4, seed=1, max_tokens=400, return_token_ids=True)["choices"]:
        ((_, arguments),) = calls(reply["message"])
        jsonschema.validate(arguments, PLAN["function"]["parameters"])
        assert head in model.tokenizer.decode(reply["token_ids"])


def test_gemma_thinks_when_an_effort_is_given(family):
    model = family("gemma4")
    assert prompt_ids(model.server, QUESTION) == model.expected(QUESTION)
    for effort, thinks in [("none", False), ("medium", True)]:
        sent = prompt_ids(model.server, QUESTION, reasoning_effort=effort)
        assert sent == model.expected(QUESTION, enable_thinking=thinks)
    assert read(model, f"{GEMMA_THOUGHT}42<turn|>", reasoning_effort="low") == ("42", "Six < 7.", [], "stop")
    fields = {"tools": [OBAN_TOOL], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    assert read(model, GEMMA_THOUGHT, **fields, reasoning_effort="low") == ("", "Six < 7.", [OBAN], "tool_calls")


def test_gemmas_turn_ends_where_it_awaits_a_result(family):
    output = f"Checking.{GEMMA_CALL}<|tool_response>"
    assert read(family("gemma4"), output, tools=[TOOL]) == ("Checking.", "", [OBAN], "tool_calls")


def test_gemma_is_shown_its_thoughts_and_every_result(family):
    model = family("gemma4")
    thought = [*QUESTION, calling("c1", "c2", reasoning_content="Look it up."), result("c1"), result("c2")]
    assert prompt_ids(model.server, thought) == model.expected(thought)
    inline = [*QUESTION, said("assistant", f"{GEMMA_THOUGHT}42"), user("Sure?")]
    assert prompt_ids(model.server, inline) == model.expected(inline)
    late = [*QUESTION, calling("c1"), user("Hurry.")]
    shown = [*late, user("<tool_response>\nHeight 1\n</tool_response>")]
    assert prompt_ids(model.server, [*late, result("c1")]) == model.expected(shown)


def test_gemma_gets_a_turn_after_the_results_of_calls_that_came_with_content(family):
    model, messages = family("gemma4"), [*QUESTION, calling("c1") | {"content": "Checking."}, result("c1")]
    turn = model.tokenizer.encode("<|turn>model\n", add_special_tokens=False)
    assert prompt_ids(model.server, messages) == model.expected(messages) + turn


@pytest.mark.parametrize("answer", ['{"name": "Ada", "age": 36}', '{"name": "Ada"}', 'Say {"name": "tide"}', "{ x }"])
def test_llamas_other_json_is_content(family, answer):
    assert read(family("llama"), f"{answer}<|eot_id|>", tools=[TOOL]) == (answer, "", [], "stop")


def test_xml_values_take_their_types_from_the_schema(family):
    kinds = {"code": "string", "text": "string", "days": "integer", "all": "boolean", "ports": "array"}
    values = {"code": "12", "text": ' "a"\n</b>\n', "days": 12, "all": True, "ports": [1, 2]}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    output = f"</think>\n\n<tool_call>\n<function=plan>\n{body}</function>\n</tool_call><|im_end|>"
    tool = function("plan", **{key: {"type": kind} for key, kind in kinds.items()})
    assert read(family("qwen3.5"), output, tools=[tool])[2] == [("plan", values)]


def test_llama_is_shown_parallel_calls_one_at_a_time(family):
    model, sent = family("llama"), [*QUESTION, calling("c1", "c2"), result("c2"), result("c1")]
    shown = [*QUESTION, calling("c1"), result("c1"), calling("c2"), result("c2")]
    assert prompt_ids(model.server, sent, tools=[TOOL]) == model.expected(shown, tools=[TOOL])


def test_mistral_is_shown_short_ids_and_alternating_roles(family):
    model = family("nemo")
    sent = [user("A"), user("B"), calling("call_1"), result("call_1"), said("developer", "Be brief."), user("C")]
    tokens = prompt_ids(model.server, sent)
    id = re.search(r'"id": "([a-zA-Z0-9]{9})"', model.tokenizer.decode(tokens))[1]
    call, answer = calling("call_1"), result("call_1") | {"tool_call_id": id}
    call["tool_calls"][0]["id"] = id
    assert tokens == model.expected([BRIEF, user("A\n\nB"), call, answer, said("assistant", "OK."), user("C")])


def test_later_instructions_are_merged_only_if_the_template_refuses_them(family):
    sent = [BRIEF, *QUESTION, said("system", "Use metres.")]
    merged = [said("system", "Be brief.\n\nUse metres."), *QUESTION]
    for model, shown in [(family("qwen3"), sent), (family("qwen3.5"), merged)]:
        assert prompt_ids(model.server, sent) == model.expected(shown)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "llama", "ministral"])
def test_a_tool_that_takes_text_can_be_called(family, name):
    model = family(name)
    output = THOUGHTS.get(name, "") + '<tool_call>\n{"name": "run", "input":\nls -l' + model.eos
    reply = model.server.respond("List.", tools=[{"type": "custom", "name": "run"}], extra=model.forcing(output))
    assert (reply["output"][-1]["type"], reply["output"][-1]["input"]) == ("custom_tool_call", "ls -l")


@pytest.mark.parametrize("name", ["qwen3", "qwq", "gemma4", "llama", "ministral"])
def test_a_continued_message_goes_on_as_content(family, name):
    model = family(name)
    fields = {"messages": [*QUESTION, said("assistant", "It is")], "continue_final_message": True, "tools": [TOOL]}
    assert read(model, f" high.{model.eos}", **fields) == (" high.", "", [], "stop")
