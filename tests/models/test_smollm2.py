"""Real weights against transformers: as published, and as llama.cpp converts and quantises them."""

import pytest
import torch
from scoring import EXACT, assert_close, assert_matches
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import gguf_files
from support.llama_cpp import converted

TEXT = (
    "The ferry leaves Oban at 06:40, unless the tide is too low for the slip. On those mornings the crew wait in the "
    "café, where the owner's logbook lists 1,204 crossings, three storms and one escaped sheep.\n\n"
    "def height(hour):\n    return 2.1 + 1.6 * math.sin(hour / 12.42 * math.tau)\n"
)


@pytest.fixture(scope="module")
def prompt(smollm2):
    return AutoTokenizer.from_pretrained(smollm2).encode(TEXT)


@pytest.fixture
def reference(smollm2):
    return AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).eval()


def test_the_published_safetensors_match(serve, smollm2, reference, prompt):
    assert_matches(serve(smollm2, EXACT), reference, prompt, generate=8)
    assert_close(serve(smollm2), reference, prompt, generate=8)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M", "Q4_0"])
def test_llama_cpps_files_match_their_dequantised_weights(serve, smollm2, reference, prompt, kind):
    path = converted(smollm2, kind)
    gguf_files.load_into(reference, path)
    assert_matches(serve(path, EXACT), reference, prompt, generate=8)
    assert_close(serve(path), reference, prompt, generate=8)


def test_quantising_at_load_stays_close_and_is_reported(smollm2_server, reference, prompt):
    assert "Q8_0" in smollm2_server.get("/health")["quant_kind"]
    assert_close(smollm2_server, reference, prompt, generate=8)


def test_the_tokenizer_and_template_in_a_gguf_equal_the_published_ones(serve, smollm2):
    server, tokenizer = serve(converted(smollm2, "F16")), AutoTokenizer.from_pretrained(smollm2)
    messages = [{"role": "user", "content": TEXT + "  Naïve 鰯 🦀 I'LL"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert server.chat(messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"] == expected


def test_a_hub_id_is_fetched_and_served(serve):
    reply = serve("HuggingFaceTB/SmolLM2-135M-Instruct").chat("What is the capital of France?", max_tokens=12)
    assert "Paris" in reply["choices"][0]["message"]["content"]
