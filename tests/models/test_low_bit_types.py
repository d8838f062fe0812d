"""SmolLM2 as llama.cpp quantises it to Q2_K, Q3_K and the IQ types."""

import subprocess
from collections import Counter

import gguf
import numpy as np
import pytest
import torch
from scoring import EXACT, assert_close, assert_matches, score
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import gguf_files
from support.llama_cpp import converted, llama_server, tool

KINDS = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"]
TEXT = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is"
STEPS = 8
# In nats, for the mean over the steps. llama.cpp rounds activations to 8 bits.
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def mixed(smollm2, tmp_path_factory):
    """Only `ffn_down` has rows that divide by 256. Each type gets that of five layers, and the rest is Q8_0."""
    folder = tmp_path_factory.mktemp("low-bit")
    text, importance, path = folder / "text.txt", folder / "importance.gguf", folder / "mixed.gguf"
    # IQ3_XXS cannot be made without an importance matrix.
    text.write_text(f"{TEXT} Madrid. " * 12)
    source = converted(smollm2, "F16")
    measure = ["-m", source, "-f", text, "-c", "64", "--chunks", "1", "--no-ppl", "-o", importance]
    subprocess.run([tool("llama-imatrix"), *measure], check=True, capture_output=True)
    command = [tool("llama-quantize"), "--imatrix", importance]
    for layer in range(30):
        command += ["--tensor-type", rf"blk\.{layer}\.ffn_down={KINDS[layer % len(KINDS)].lower()}"]
    subprocess.run([*command, source, path, "Q8_0"], check=True, capture_output=True)
    held = Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors)
    assert [held[kind] for kind in KINDS] == [5] * len(KINDS)
    return path


@pytest.fixture(scope="module")
def prompt(smollm2):
    return AutoTokenizer.from_pretrained(smollm2).encode(TEXT)


def test_the_logprobs_are_those_of_the_dequantised_weights(serve, smollm2, mixed, prompt):
    reference = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).eval()
    gguf_files.load_into(reference, mixed)
    assert_matches(serve(mixed, EXACT), reference, prompt, generate=STEPS)
    assert_close(serve(mixed), reference, prompt, generate=STEPS)


def test_the_answer_is_llama_cpps(serve, mixed, prompt):
    with llama_server(mixed) as client:
        body = {"prompt": prompt, "n_predict": STEPS, "temperature": 0, "n_probs": 1}
        steps = client.post("/completion", json=body).json()["completion_probabilities"]
    assert len(steps) == STEPS
    server = serve(mixed, EXACT)
    ours = score(server, prompt + [step["id"] for step in steps]).logprobs[-STEPS:]
    assert np.abs(np.subtract(ours, [step["logprob"] for step in steps])).mean() < TOLERANCE
    assert server.complete(prompt, max_tokens=1, temperature=0)["choices"][0]["text"] == steps[0]["token"] == " Madrid"
