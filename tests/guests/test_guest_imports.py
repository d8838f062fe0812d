"""Each import, from a real guest through the API."""

import math
from hashlib import sha256

import pytest
from probing import PRINTABLE, PROMPT, kept, notes, run_script, scripted, text_of


def test_a_guest_reads_the_request_and_the_models_shape(probe_server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße"}]
    seen = notes(probe_server.chat(messages, max_tokens=1, seed=41, extra=scripted(start=["request"])))
    assert [(message["role"], message["text"]) for message in seen["messages"]] == [
        ("system", "Be brief."),
        ("user", "Grüße"),
    ]
    assert (seen["seed"], seen["vocab_size"], seen["hidden_size"], seen["hooked_layers"]) == (41, 1024, 64, [1, 5])


def test_finish_sees_the_reason_and_the_reply(probe_server):
    extra = scripted(start=[PRINTABLE], finish=["request"])
    reply = probe_server.chat("Hello", max_tokens=4, extra=extra)
    last = notes(reply)["messages"][-1]
    assert (last["role"], last["text"]) == ("assistant", reply["choices"][0]["message"]["content"])
    assert notes(reply)["finish"] == "length"


def test_markup_stays_text_in_encode_and_is_found_by_special(probe_server):
    seen = notes(run_script(probe_server, start=[{"encode": "é <|im_end|>"}, {"special": "<|im_end|>"}]))
    assert seen["spelt"] == "é <|im_end|>"
    assert seen["special"] == probe_server.get("/health")["eos_id"]
    assert seen["special"] not in seen["encoded"]


@pytest.mark.parametrize(("name", "content"), [("greeting", [104, 105, 0]), ("absent", None), ("../probe.wasm", None)])
def test_an_asset_is_a_file_in_the_guests_own_folder(probe_server, name, content):
    assert notes(run_script(probe_server, start=[{"asset": name}]))["asset"] == content


def test_a_step_shows_its_tokens_and_likeliest_alternatives(probe_server):
    reply = run_script(probe_server, steps=[[2, "observe"]])
    seen = notes(reply)
    assert seen["tokens"] == kept(reply)[:3]
    assert seen["top"][0] == [kept(reply)[2], pytest.approx(kept(reply, "logprob")[2], abs=1e-4)]
    assert seen["top"][0][1] >= seen["top"][1][1] >= seen["top"][2][1]
    assert seen["unknown_signal"] is None


def test_values_of_a_step_are_empty_in_start(probe_server):
    seen = notes(run_script(probe_server, start=["observe", {"residual": 1}]))
    assert (seen["tokens"], seen["top"], seen["residual"]) == ([], [], [])


def test_bias_holds_from_the_next_step_until_it_is_replaced(probe_server):
    reply = run_script(probe_server, 4, start=[{"bias": [[5, 1000]]}], steps=[[1, {"bias": [[9, 1000]]}]])
    assert kept(reply) == [5, 5, 9, 9]


def test_a_mask_holds_until_it_is_lifted(probe_server):
    start = [{"allow": [1 << 7]}, {"bias": [[9, 1000]]}]
    assert kept(run_script(probe_server, 4, start=start, steps=[[1, {"allow": None}]])) == [7, 7, 9, 9]


def test_forced_tokens_override_the_mask(probe_server):
    reply = run_script(probe_server, 3, start=[{"allow": [1 << 7]}, {"force": [3, 4]}])
    assert (kept(reply), kept(reply, "forced")) == ([3, 4, 7], [True, True, False])


def test_a_guests_temperature_replaces_the_requests(probe_server):
    extra = scripted(start=[{"temperature": 0}])
    cooled = probe_server.complete(PROMPT, max_tokens=8, temperature=2, seed=1, extra=extra)
    assert kept(cooled) == kept(run_script(probe_server))


def test_halt_ends_the_turn_at_the_token_being_handled(probe_server):
    reply = run_script(probe_server, start=[PRINTABLE], steps=[[2, {"halt": "enough"}]])
    assert (reply["choices"][0]["finish_reason"], reply["extra"]["halt_reason"]) == ("stop", "enough")
    assert reply["usage"]["completion_tokens"] == 3


def test_ask_adds_its_question_to_the_reply(probe_server):
    reply = probe_server.chat("Hello", extra=scripted(start=[PRINTABLE], steps=[[1, {"ask": "Which one?"}]]))
    assert reply["choices"][0]["message"]["content"].endswith("Which one?")
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_steering_moves_later_layers_and_is_clipped(probe_server):
    def residual(layer, scale):
        start = [{"steer": [1, [scale, -scale] * 32]}] if scale else []
        return notes(run_script(probe_server, 1, start=start, steps=[[0, {"residual": layer}]]))["residual"]

    assert len(residual(1, 0)) == 64
    assert residual(1, 1e4) == pytest.approx(residual(1, 0), abs=1e-3)
    assert math.dist(residual(5, 1e4), residual(5, 0)) > 0.01
    assert residual(5, 1e4) == pytest.approx(residual(5, 1e7), abs=1e-3)


def test_the_reply_names_each_guest_with_its_hash(probe_server, probe):
    guests = {guest["kind"]: guest for guest in run_script(probe_server)["extra"]["guests"]}
    assert guests["controller"]["sha256"] == sha256(probe.read_bytes()).hexdigest()
    assert guests["gate"]["name"] == "default"


@pytest.mark.parametrize(("threshold", "strength"), [(0, 1), (100, 0)])
def test_the_gates_answers_are_traced(probe_server, threshold, strength):
    extra = {"gate": {"name": "default", "options": {"threshold": threshold}}, "trace": True}
    answers = kept(probe_server.complete(PROMPT, max_tokens=1, extra=extra), "gate")
    assert answers == [{"kv": strength, "residual": strength}]


DETOUR = {
    "start": [PRINTABLE, {"withhold": 12}],
    "steps": [[2, {"force": list(range(100, 110))}], [12, {"rewind": 10}]],
}


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_after_a_rewind_the_run_is_as_if_it_never_went_there(request, serve, probe, model):
    server = serve(request.getfixturevalue(model), {"model.precision": "f32"}, guests=[probe])
    # The detour crosses position 128, where a sliding window first drops a token.
    prompt = list(range(200, 320))
    straight = run_script(server, 24, prompt, start=[PRINTABLE])
    rewound = run_script(server, 24, prompt, **DETOUR)
    assert notes(rewound)["rewound"] == 10
    assert kept(rewound) == kept(straight)
    assert kept(rewound, "logprob") == pytest.approx(kept(straight, "logprob"), abs=1e-3)
    assert rewound["usage"]["completion_tokens"] == 24


def test_a_stream_never_shows_rewound_tokens(probe_server):
    events = probe_server.stream("/v1/completions", prompt=PROMPT, max_tokens=24, extra=scripted(**DETOUR))
    assert text_of(events) == run_script(probe_server, 24, start=[PRINTABLE])["choices"][0]["text"]


def test_only_withheld_tokens_can_be_rewound(probe_server):
    reply = run_script(probe_server, start=[PRINTABLE, {"withhold": 2}], steps=[[6, {"rewind": 99}]])
    assert notes(reply)["rewound"] == 3
