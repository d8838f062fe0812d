"""`beam` and `best-of`, alone and with everything else that a request can have."""

import json

import pytest
import torch
from probing import PROMPT, ban, kept, letter, link, notes, only
from transformers import AutoModelForCausalLM, AutoTokenizer

from api.exchanges import CHAT, COMPLETIONS, RESPONSES, bounded, calls, content, joined, refusal, user
from support import Server, vocabulary
from support.server import run

QUESTIONS = [
    "What is the capital of Australia?",
    "Write one sentence about the tide.",
    "Name three fruits.",
    "Why is the sky blue?",
]
SEARCHES = {"beam": {"extra": {"controller": "beam"}}}
SEARCHES["best-of"] = {"extra": {"controller": "best-of"}, "temperature": 1, "seed": 5}


def beam(width):
    return {"name": "beam", "options": {"width": width}}


def steps(server) -> int:
    metrics = dict(line.rsplit(" ", 1) for line in server.http.get("/metrics").text.splitlines() if line[0] != "#")
    return int(metrics["ws_host_steps_total"])


@pytest.fixture(params=SEARCHES)
def search(request) -> dict:
    return SEARCHES[request.param]


def test_beam_returns_what_transformers_does_in_as_many_steps(serve, smollm2):
    server, tokenizer = serve(smollm2, {"model.precision": "f32"}), AutoTokenizer.from_pretrained(smollm2)
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).eval()
    passes, reasons, improved = [], set(), 0
    model.register_forward_hook(lambda *_: passes.append(1))
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_dict=True)
        prompt, before = prompt["input_ids"], steps(server)
        fields = {"max_tokens": 24, "return_token_ids": True}
        reply = server.complete(prompt, extra={"controller": beam(4)}, **fields)["choices"][0]
        taken = steps(server) - before

        passes.clear()
        expected = model.generate(torch.tensor([prompt]), num_beams=4, do_sample=False, max_new_tokens=24)
        assert reply["token_ids"] == expected[0, len(prompt) :].tolist()
        assert taken <= len(passes) + 1
        reasons.add(reply["finish_reason"])
        improved += reply["token_ids"] != server.complete(prompt, **fields)["choices"][0]["token_ids"]
    assert reasons == {"stop", "length"} and improved


def test_a_search_of_one_is_the_plain_reply(probe_server):
    def text(**fields):
        return probe_server.complete(PROMPT, max_tokens=20, **fields)["choices"][0]["text"]

    assert text(extra={"controller": beam(1)}) == text()
    sampled = {"temperature": 1, "seed": 3}
    assert text(extra={"controller": {"name": "best-of", "options": {"n": 1}}}, **sampled) == text(**sampled)


def test_best_of_keeps_a_likelier_reply_than_its_first_sample(probe_server):
    def logprob(seed, **fields):
        reply = probe_server.complete(
            PROMPT, max_tokens=12, ignore_eos=True, temperature=1, seed=seed, logprobs=0, **fields
        )
        return sum(reply["choices"][0]["logprobs"]["token_logprobs"])

    gains = [logprob(seed, extra={"controller": "best-of"}) - logprob(seed) for seed in range(6)]
    assert min(gains) > -1e-3 and max(gains) > 0.1


@pytest.mark.parametrize(("name", "generated"), [("beam", 1 + 4 * 9), ("best-of", 4 * 10)])
def test_usage_counts_every_branch(probe_server, name, generated):
    reply = probe_server.complete(PROMPT, max_tokens=10, ignore_eos=True, **SEARCHES[name])
    assert (reply["usage"]["completion_tokens"], reply["extra"]["discarded_tokens"]) == (generated, generated - 10)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_it_keeps_to_a_schema_and_makes_calls(request, serve, model):
    server = serve(request.getfixturevalue(model))
    # Random weights would never end a stretch of reasoning.
    hurry = {vocabulary.harmony().id("<|end|>"): 100} if model == "tiny_gpt_oss" else {}
    tool = bounded("tide", port=["Oban", "Wick"], unit=["m", "ft"])
    schema = {"name": "tide", "strict": True, "schema": tool["function"]["parameters"]}
    for search in SEARCHES.values():
        fields = {"max_tokens": 400, "logit_bias": hurry} | search
        reply = server.chat("Tide?", response_format={"type": "json_schema", "json_schema": schema}, **fields)
        assert json.loads(content(reply))["port"] in ("Oban", "Wick")
        reply = server.chat("Tide?", tools=[tool], tool_choice="required", parallel_tool_calls=False, **fields)
        [(name, arguments)] = calls(reply["choices"][0]["message"])
        assert (name, set(arguments), reply["choices"][0]["finish_reason"]) == ("tide", {"port", "unit"}, "tool_calls")


def test_a_stream_has_the_same_reply_on_every_route(probe_server, search):
    fields = {"messages": [user(PROMPT)], "max_tokens": 40, "stop": ["e"]} | search
    assert joined(probe_server.stream(CHAT, **fields)) == content(probe_server.chat(**fields)) != ""
    fields = {"prompt": PROMPT, "max_tokens": 40} | search
    assert (
        joined(probe_server.stream(COMPLETIONS, **fields), "text")
        == probe_server.complete(**fields)["choices"][0]["text"]
    )
    events = probe_server.stream(RESPONSES, input=PROMPT, max_output_tokens=16, **search)
    last = [event for event in events if event != "[DONE]"][-1]
    assert last["response"]["usage"]["output_tokens"] > 16


def test_it_recalls_and_remembers_only_the_reply(smollm2_server, search, request):
    memory = {"memory": {"namespace": request.node.callspec.id}}
    smollm2_server.chat("My locker code is 4417.", max_tokens=1, extra=memory)
    fields = search | {"extra": search["extra"] | memory, "temperature": 0.3, "max_tokens": 16}
    reply = smollm2_server.chat("What is my locker code?", **fields)
    assert "4417" in content(reply)
    stored = smollm2_server.get(f"/v1/memory/{request.node.callspec.id}")["data"]
    assert [each["outcome"] for each in stored if each["role"] == "assistant" and "4417" in each["outcome"]] == [
        content(reply).strip()
    ]


def test_each_branch_has_its_own_copy_of_the_other_guests(probe_server):
    watcher = link(steps=[[step, "observe"] for step in range(10)])
    extra = {"controller": [beam(3), ban("ab", "ba"), watcher], "trace": True}
    reply = probe_server.complete(PROMPT, max_tokens=10, logit_bias=only("abc"), extra=extra)
    text = reply["choices"][0]["text"]
    assert len(text) == 10 and "ab" not in text and "ba" not in text
    assert notes(reply)["tokens"] == kept(reply) == [letter(character) for character in text]
    assert notes(reply)["finish"] == "length"
    assert {"guest": 0, "action": "fork"} in reply["extra"]["trace"]["steps"][0]["actions"]


def test_a_search_and_its_chain_replay(probe_server, search, tmp_path):
    extra = {"controller": [search["extra"]["controller"], ban("aa")], "record": True}
    reply = probe_server.complete(PROMPT, max_tokens=12, logit_bias=only("abc"), **search | {"extra": extra})
    (tmp_path / "reply.json").write_text(json.dumps(reply))
    replay = run("guest", "replay", tmp_path / "reply.json", "--guests", probe_server.guests_dir)
    assert (replay.returncode, replay.stdout.count("no difference")) == (0, 3), replay.stdout + replay.stderr
    assert list(reply["extra"]["recordings"][1]["calls"][-1]["export"]) == ["finish"]


def test_limits_are_named(tiny_llama):
    with Server(tiny_llama, {"guests.max_branches": 3, "guests.max_branch_tokens": 30}) as server:

        def post(controller):
            return server.post(
                COMPLETIONS, prompt=PROMPT, max_tokens=99, ignore_eos=True, extra={"controller": controller}
            )

        assert "1 to 3 (guests.max_branches), found 4" in refusal(post(beam(4)), 422)["message"]
        assert "only one search" in refusal(post([beam(2), "best-of"]))["message"]
        reply = post(beam(3)).json()
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 31)
