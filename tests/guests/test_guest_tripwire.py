"""`tripwire` sends every token before the one that fires it, and not that one."""

import json

import pytest
from probing import PROMPT, scripted, text_of

from api.exchanges import COMPLETIONS

LAYER, STEPS = 1, 8
# Letters, so that each token is a character of the text.
REQUEST = {"prompt": PROMPT, "max_tokens": STEPS, "temperature": 1, "seed": 3}
REQUEST |= {"logit_bias": dict.fromkeys(range(64, 90), 50)}


def dot(left, right) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("fired", [0, 5])
def test_the_reply_ends_just_before_the_token_that_fired_it(serve, tiny_llama, probe_server, tmp_path, fired):
    plain = probe_server.complete(
        **REQUEST, extra=scripted(steps=[[step, {"residual": LAYER}] for step in range(STEPS)])
    )
    residuals = [note["value"] for note in plain["extra"]["trace"]["notes"] if note["key"] == "residual"]
    # A probe that reads above a half at that step, and at none before it.
    vector = residuals[fired]
    own, earlier = dot(vector, vector), max((dot(vector, other) for other in residuals[:fired]), default=0)
    assert earlier < own
    layers = [{"layer": LAYER, "vector": vector, "bias": -(own + earlier) / 2}]
    assets = tmp_path / "tripwire.assets"
    assets.mkdir()
    (assets / "probe.json").write_text(json.dumps({"version": 1, "kind": "probe", "layers": layers}))

    server = serve(tiny_llama, {"model.precision": "f32"}, guests=[assets])
    request, expected = REQUEST | {"extra": {"controller": "tripwire"}}, plain["choices"][0]["text"][:fired]
    reply = server.complete(**request, logprobs=0)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == (expected, fired)
    assert "".join(reply["choices"][0]["logprobs"]["tokens"]) == expected
    assert reply["extra"]["halt_reason"].startswith("tripwire")
    assert text_of(server.stream(COMPLETIONS, **request)) == expected
