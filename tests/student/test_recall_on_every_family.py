"""Recalled text gives the logprobs of that text in the prompt, whatever a model's layers are."""

import numpy as np
import pytest
from reference import load_student

from memory.remembering import FACTS, QUESTION, recalled, tell, told, user
from models.scoring import EXACT, EXACT_TOLERANCE, reference_logprobs
from support import families

# Longer than the window, so that a window layer sees the recalled text and has lost the start.
HISTORY = told(*(f"The {thing} looked lovely this morning." for thing in ["garden", "harbour", "meadow"] * 3))
OTHERS = ["qwen3", "qwen3_moe", "mistral", "ministral", "ministral3", "phi4_mini", "gemma3_unspaced", "qwen35"]
OTHERS += ["gemma4_moe", "gemma4_edge"]


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "llama student", "gpt_oss student", *OTHERS])
def test_latent_recall_equals_text_in_the_prompt_and_a_reference_model(serve, request, tmp_path, family):
    teacher, _, student = family.partition(" ")
    if student:
        folder = request.getfixturevalue("lively_students")[teacher]
    elif family in OTHERS:
        folder = families.save(getattr(families, family)(), tmp_path / family)
    else:
        folder = request.getfixturevalue(f"tiny_{teacher}")
    server = serve(folder, EXACT)
    tell(server, "notes", *FACTS, "The password for vault K7 is now 7755.")

    def reply(**memory):
        extra = {"memory": {"namespace": "notes", "write": False} | memory, "trace": True}
        fields = {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
        reply = server.chat([*HISTORY, user(QUESTION)], extra=extra, **fields)
        steps = reply["extra"]["trace"]["steps"]
        return reply, [step["token"] for step in steps], np.array([step["logprob"] for step in steps])

    (latent, tokens, logprobs), (text, text_tokens, text_logprobs) = reply(), reply(prompt_tokens=1024)
    without, _, plain_logprobs = reply(recall=False)
    assert len(recalled(latent)) == 2 and recalled(latent) == recalled(text)
    assert tokens == text_tokens and np.abs(logprobs - text_logprobs).max() < EXACT_TOLERANCE
    assert np.abs(logprobs - plain_logprobs).max() > 100 * EXACT_TOLERANCE
    assert latent["usage"]["prompt_tokens"] == without["usage"]["prompt_tokens"] < text["usage"]["prompt_tokens"]

    if student:
        expected = reference_logprobs(load_student(folder), text["prompt_token_ids"] + tokens)
        assert np.abs(logprobs - expected[np.arange(-len(tokens), 0), tokens]).max() < EXACT_TOLERANCE
