"""Drafts and forced tokens change nothing but the number of steps."""

import pytest
from exchanges import CHAT, content, refusal, user

from support import Server

SAMPLED = {"temperature": 0.9, "seed": 5, "max_tokens": 60, "logprobs": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def undrafted(tiny_llama, probe):
    with Server(tiny_llama, {"speculation.enabled": False}, guests=[probe]) as server:
        yield server


def verified(server) -> int:
    return server.get("/health")["engine"]["verified_tokens"]


def test_a_prediction_is_verified_and_counted_and_changes_no_token(smollm2_server):
    text = "def area(width, height):\n    return width * height\n"
    request = {"messages": f"Write this again, with w for width:\n{text}", "max_tokens": 40, "logprobs": True}
    plain = smollm2_server.chat(**request)
    for predicted, is_right in [(content(plain), True), ("Zebras zigzag.", False)]:
        before = verified(smollm2_server)
        reply = smollm2_server.chat(**request, prediction={"type": "content", "content": predicted})
        counts = reply["usage"]["completion_tokens_details"]
        assert reply["choices"] == plain["choices"]
        assert (counts["accepted_prediction_tokens"] > counts["rejected_prediction_tokens"]) == is_right
        assert not is_right or verified(smollm2_server) > before


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 1.3, "min_tokens": 20}])
def test_a_guests_draft_changes_no_sampled_token(generic_tools, undrafted, fields):
    def drafting(server, tokens):
        extra = {"controller": {"name": "probe", "options": {"start": [{"draft": tokens}]}}}
        return server.chat("Go.", extra=extra, **SAMPLED, **fields)["choices"]

    wanted = drafting(undrafted, [])
    right, before = wanted[0]["token_ids"], verified(generic_tools.server)
    for tokens in [right, [*right[:9], 5, *right[10:]], [7] * 30]:
        assert drafting(generic_tools.server, tokens) == wanted == drafting(undrafted, tokens)
    assert verified(generic_tools.server) > before and verified(undrafted) == 0


def test_what_a_schema_forces_shares_steps(generic_tools):
    server, text = generic_tools.server, "a long constant that leaves the model no choice at all"
    format, before = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}, verified(server)
    assert content(server.chat("Go.", response_format=format)) == f'"{text}"'
    assert verified(server) > before


def test_a_bad_prediction_is_refused(tiny_server):
    error = refusal(tiny_server.post(CHAT, messages=[user("Go.")], prediction={"type": "file", "content": "a"}))
    assert error["param"] == "prediction.type"
