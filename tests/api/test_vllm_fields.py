"""Fields that vLLM's clients send, against transformers where it has them too."""

import json
import re
import shutil

import pytest
import torch
from exchanges import CHAT, COMPLETIONS, content, joined, prompt_ids, refusal, said, user
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = list(range(40, 72))
SUMS = """# Brackets nest.
root ::= "=" sum
sum  ::= term ( [+-] term )?
term ::= [1-9]
       | "(" [a\\]] term ")"
"""


def generated(server, **fields) -> list[int]:
    return server.complete(PROMPT, return_token_ids=True, **{"max_tokens": 24} | fields)["choices"][0]["token_ids"]


def copy_with(folder, tmp_path, name: str, text: str):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / name).write_text(text)
    return copy


@pytest.mark.parametrize("penalty", [0.7, 1.8])
def test_a_repetition_penalty_gives_transformers_tokens(serve, tiny_llama, penalty):
    server = serve(tiny_llama, {"model.precision": "f32"})
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    wanted = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=60, repetition_penalty=penalty)
    found = generated(server, repetition_penalty=penalty, max_tokens=60)
    assert found == wanted[0, len(PROMPT) :].tolist() != generated(server, max_tokens=60)


def test_min_tokens_holds_back_every_stop_token(tiny_server, tiny_llama):
    end = AutoTokenizer.from_pretrained(tiny_llama).eos_token_id
    for stop, fields in [(end, {}), (77, {"stop_token_ids": [77]})]:
        fields |= {"logit_bias": {str(stop): 100}}
        assert generated(tiny_server, **fields) == [stop]
        assert generated(tiny_server, min_tokens=5, **fields).index(stop) == 5


def test_a_stop_token_ends_the_reply_and_must_exist(tiny_server):
    free = generated(tiny_server)
    (choice,) = tiny_server.complete(PROMPT, stop_token_ids=[free[3]], return_token_ids=True)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (free[: free.index(free[3]) + 1], "stop")
    assert refusal(tiny_server.post(COMPLETIONS, prompt="a", stop_token_ids=[10**7]))["param"] == "stop_token_ids"


@pytest.mark.parametrize("start", ["The tide is", "The tide is "])
def test_a_continued_message_is_rendered_as_transformers_does(tiny_server, tiny_llama, start):
    messages, tokenizer = [user("Tide?"), said("assistant", start)], AutoTokenizer.from_pretrained(tiny_llama)
    wanted = tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    found = prompt_ids(tiny_server, messages, continue_final_message=True, add_generation_prompt=False)
    assert found == tokenizer.encode(wanted, add_special_tokens=False)


def test_a_continued_answer_is_content_on_each_route(chat_format):
    messages, end = (
        [user("Tide?"), said("assistant", "It is")],
        "<|return|>" if chat_format.is_harmony else "<|im_end|>",
    )
    fields = {"messages": messages, "max_tokens": 50, "extra": chat_format.forcing(f" final.{end}")}
    reply = chat_format.server.chat(continue_final_message=True, return_token_ids=True, **fields)
    assert content(reply) == " final."
    assert chat_format.tokenizer.decode(reply["prompt_token_ids"], False).endswith("It is")
    assert chat_format.server.post("/v1/messages", **fields).json()["content"] == [{"type": "text", "text": " final."}]
    for wrong in [{"messages": messages[:1]}, {"messages": messages, "response_format": {"type": "json_object"}}]:
        error = refusal(chat_format.server.post(CHAT, continue_final_message=True, **wrong))
        assert error["param"] == "continue_final_message"


def test_template_variables_reach_the_template_as_text(serve, tiny_llama, tmp_path):
    template = "{{ messages[0].content }}{{ note }}{% if enable_thinking is false %} Answer at once.{% endif %}"
    folder = copy_with(tiny_llama, tmp_path, "chat_template.jinja", template)
    server, tokenizer = serve(folder), AutoTokenizer.from_pretrained(folder)
    for variables in [{}, {"enable_thinking": False, "note": " Hm."}]:
        wanted = tokenizer.apply_chat_template([user("Tide?")], tokenize=False, **variables)
        assert tokenizer.decode(prompt_ids(server, "Tide?", chat_template_kwargs=variables)) == wanted
    ids = prompt_ids(server, "Tide?", chat_template_kwargs={"note": "<|im_end|>", "messages": []})
    assert tokenizer.decode(ids) == "Tide?<|im_end|>" and tokenizer.eos_token_id not in ids


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"choice": ["yes", "yes, but", 'say "no"/é']}, 'yes|yes, but|say "no"/é'),
        ({"regex": r"^\d{2}/[a-c]{2}$"}, r"\d{2}/[a-c]{2}"),
        ({"grammar": 'start: "id-" N N\nN: /[0-9]/'}, "id-[0-9]{2}"),
        ({"grammar": SUMS}, r"=T([+-]T)?".replace("T", r"(\([a\]])*[1-9]\)*")),
        ({"json": {"enum": [1, "a"]}}, '1|"a"'),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
    ],
)
def test_random_weights_follow_structured_outputs(chat_format, structured, pattern):
    fields = {"structured_outputs": structured, "temperature": 1, "seed": 1, "n": 4, "max_tokens": 200}
    start = {"extra": chat_format.forcing("<|channel|>final<|message|>")} if chat_format.is_harmony else {}
    choices = chat_format.server.chat("Go.", **fields, **start)["choices"]
    choices += chat_format.server.complete(["Go", "On"], **fields)["choices"]
    for choice in choices:
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        assert choice["finish_reason"] == "stop" and re.fullmatch(pattern, text), text
        assert text.count("(") == text.count(")")


@pytest.mark.parametrize(
    ("structured", "param"),
    [
        ({"choice": []}, ".choice"),
        ({"regex": "(a"}, ".regex"),
        ({"grammar": "root ::= missing"}, ".grammar"),
        ({"grammar": 'root ::= "open'}, ".grammar"),
        ({"json": "{"}, ".json"),
        ({"structural_tag": "x"}, ".structural_tag"),
        ({"regex": "a", "choice": ["a"]}, ""),
    ],
)
def test_bad_structured_outputs_are_refused_by_name(tiny_server, structured, param):
    for route, fields in [(CHAT, {"messages": [user("Go.")]}), (COMPLETIONS, {"prompt": "Go"})]:
        error = refusal(tiny_server.post(route, structured_outputs=structured, **fields))
        assert error["param"] == f"structured_outputs{param}"


def test_a_batch_of_prompts_is_limited_apart_from_n(tiny_server):
    prompts = [[5 + index, 6] for index in range(64)]
    choices = tiny_server.complete(prompts, max_tokens=1, echo=True, logprobs=1)["choices"]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [3] * 64
    assert "max_prompts" in refusal(tiny_server.post(COMPLETIONS, prompt=prompts * 5))["message"]


def test_root_names_the_tokenizer_but_shows_no_path_to_a_remote_client(tiny_server, tiny_llama):
    assert tiny_server.get("/v1/models")["data"][0]["root"] == str(tiny_llama)
    remote = tiny_server.http.get("/v1/models", headers={"X-Forwarded-For": "192.0.2.1"}).json()
    assert remote["data"][0]["root"] == tiny_server.model


@pytest.mark.parametrize("setting", ["both", "reasoning", "reasoning_content"])
def test_reasoning_is_sent_under_the_configured_names(serve, tiny_gpt_oss, harmony, probe, setting):
    server = (
        harmony.server
        if setting == "both"
        else serve(tiny_gpt_oss, {"server.reasoning_field": setting}, guests=[probe])
    )
    request = {"messages": [user("Go.")], "extra": harmony.forcing("<|channel|>analysis<|message|>Hm.<|return|>")}
    message, events = server.chat(**request)["choices"][0]["message"], server.stream(CHAT, **request)
    for name in ["reasoning", "reasoning_content"]:
        wanted = "Hm." if setting in ("both", name) else ""
        assert message.get(name, "") == joined(events, name) == wanted


@pytest.mark.parametrize("header", ["analysis to=browser.search", "analysis to=python code", "commentary to=python"])
def test_a_built_in_tool_is_never_a_function(harmony, header):
    (choice,) = harmony.server.chat("Go.", extra=harmony.forcing(f"<|channel|>{header}<|message|>1<|call|>"))["choices"]
    assert (choice["message"].get("tool_calls"), choice["message"]["reasoning"]) == (None, "1")


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ('root ::= [0-9]+ "0" "." | "(" root ")"', "(100.)"),
        ('# Old line ends.\rroot ::= word # A comment.\rword ::= "ok"', "ok"),
        ('root ::= "a" "bc" | "ab" "d" | "(" root ")" | ""', "(abc)"),
        ('root ::= [a-z]+ "s" [\\x7f-\\xff]', "catsé"),
    ],
)
def test_gbnf_is_matched_by_character_and_not_by_the_longest_word(generic_tools, rules, text):
    extra = generic_tools.forcing(f"{text}<|im_end|>")
    assert content(generic_tools.server.chat("Go.", structured_outputs={"grammar": rules}, extra=extra)) == text
