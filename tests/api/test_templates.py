"""Prompts from a model's own template, against transformers' `apply_chat_template`."""

import copy
import json
import shutil

import pytest
from exchanges import CHAT, TOOL, prompt_ids, refusal, said, tool_exchange, user
from transformers import AutoTokenizer

from support import Server, gguf_files, tiny

CONVERSATIONS = {
    "one-turn": [user("Name a fruit.")],
    "system": [said("system", "Be brief."), user("Name a fruit.")],
    "empty-reply": [user("Name a fruit."), said("assistant", ""), user("Try again.")],
    "awkward-text": [user('\n  {{ braces }} "é" 🦀 <b>\n\n'), said("assistant", " spaced "), user("{% raw %}")],
}


@pytest.fixture(scope="module", params=["smollm2", "qwen2", "phi3", "phi3-gguf"])
def pair(request, tmp_path_factory):
    """A server, and transformers' tokenizer for the same model."""
    if request.param == "smollm2":
        yield (
            request.getfixturevalue("smollm2_server"),
            AutoTokenizer.from_pretrained(request.getfixturevalue("smollm2")),
        )
        return
    source = getattr(tiny, request.param.removesuffix("-gguf"))()
    folder = source.save(tmp_path_factory.mktemp("template"))
    path = gguf_files.write(source, folder.with_suffix(".gguf")) if request.param.endswith("-gguf") else folder
    with Server(path) as server:
        yield server, AutoTokenizer.from_pretrained(folder)


def rendered(tokenizer, messages, **options) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_prompt_equals_transformers(pair, name):
    server, tokenizer = pair
    assert prompt_ids(server, CONVERSATIONS[name]) == rendered(tokenizer, CONVERSATIONS[name])


def test_a_developer_message_is_a_system_message(pair):
    server, tokenizer = pair
    messages = [said("developer", "Be brief."), user("Name a fruit.")]
    assert prompt_ids(server, messages) == rendered(tokenizer, CONVERSATIONS["system"])


def test_a_template_that_knows_tools_renders_them_itself(own_tools, tiny_qwen2):
    messages = tool_exchange(content="")
    parsed = copy.deepcopy(messages)
    called = parsed[1]["tool_calls"][0]["function"]
    called["arguments"] = json.loads(called["arguments"])
    expected = rendered(AutoTokenizer.from_pretrained(tiny_qwen2), parsed, tools=[TOOL])
    assert prompt_ids(own_tools.server, messages, tools=[TOOL]) == expected


def test_a_template_that_knows_no_tools_still_shows_the_whole_exchange(tiny_server, tiny_llama):
    text = AutoTokenizer.from_pretrained(tiny_llama).decode(prompt_ids(tiny_server, tool_exchange(), tools=[TOOL]))
    tools, exchange = text.split("Tide at Oban?")
    assert "Tide height." in tools and "port" in tools
    assert exchange.index("tide") < exchange.index("Oban") < exchange.index("2.1 m")


@pytest.mark.parametrize("end", ["\r\n", "\r"], ids=["crlf", "cr"])
def test_a_templates_line_ends_do_not_change_the_prompt(serve, tiny_llama, tmp_path, end):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    source = "{% for m in messages %}\n<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>\n{% endfor %}\nReply:\n"
    (folder / "chat_template.jinja").write_text(source, newline=end)
    messages = [user("A message keeps\r\nits own.")]
    expected = rendered(AutoTokenizer.from_pretrained(folder), messages, chat_template=source)
    assert prompt_ids(serve(folder), messages) == expected


def test_a_model_without_a_template_completes_text_and_refuses_chat(serve, tmp_path):
    source = tiny.llama()
    source.vocabulary = copy.copy(source.vocabulary)
    source.vocabulary.template = None
    server = serve(source.save(tmp_path))
    assert server.complete("Hello.", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert "template" in refusal(server.post(CHAT, messages=[user("Hello.")]))["message"]
