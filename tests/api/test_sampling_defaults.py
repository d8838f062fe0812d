"""A model's own sampling settings fill in what a request leaves out."""

import json
import shutil

import pytest
from exchanges import COMPLETIONS, RESPONSES

from support import gguf_files, tiny

STATED = {"temperature": 0.75, "top_k": 4, "top_p": 0.375, "min_p": 0.25}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def sampled(server, **fields) -> list[list[int]]:
    body = {"prompt": [40, 41], "max_tokens": 32, "n": 4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    return [choice["token_ids"] for choice in server.http.post(COMPLETIONS, json=body | fields).json()["choices"]]


@pytest.fixture
def stating(serve, tiny_llama, tmp_path):
    """Serves the model with these fields in its generation_config.json."""

    def start(fields: dict):
        file = shutil.copytree(tiny_llama, tmp_path / "model") / "generation_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
        return serve(file.parent, {"model.precision": "f32"})

    return start


def check_defaults(server):
    unasked = sampled(server)
    assert unasked == sampled(server, **STATED) == sampled(server, **dict.fromkeys(STATED))
    for name, value in NEUTRAL.items():
        assert unasked != sampled(server, **{name: value}) == sampled(server, **STATED | {name: value}), name


def test_generation_config_gives_each_default_and_a_request_overrides_each(stating):
    check_defaults(stating(STATED | {"do_sample": True}))


def test_gguf_metadata_does_the_same(serve, tmp_path):
    def state(out):
        out.add_uint32("general.sampling.top_k", STATED["top_k"])
        for key, name in [("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p")]:
            out.add_float32(f"general.sampling.{key}", STATED[name])

    path = gguf_files.write(tiny.llama(), tmp_path / "model.gguf", edit=state)
    check_defaults(serve(path, {"model.precision": "f32"}))


def test_a_model_that_says_not_to_sample_is_greedy_unless_asked(stating):
    server = stating({"do_sample": False})
    assert sampled(server) == sampled(server, temperature=0) != sampled(server, temperature=1)


def test_a_response_reports_the_values_that_it_was_sampled_with(stating):
    server = stating({"temperature": 0.6, "top_p": 0.9})
    reply = server.http.post(RESPONSES, json={"input": "Hello.", "max_output_tokens": 1, "top_p": 0.5}).json()
    assert (reply["temperature"], reply["top_p"]) == (0.6, 0.5)


def test_a_default_that_cannot_be_applied_is_logged_and_passed_over(stating):
    server = stating({"top_p": 7, "repetition_penalty": -1})
    assert sampled(server) == sampled(server, **NEUTRAL)
    lines = [line for line in server.logs().splitlines() if "is not applied" in line]
    assert sorted(json.loads(line)["key"] for line in lines) == ["repetition_penalty", "top_p"]


def test_the_checkpoints_repetition_penalty_is_the_default(stating):
    server = stating({"repetition_penalty": 5})
    assert sampled(server) == sampled(server, repetition_penalty=5) != sampled(server, repetition_penalty=1)
