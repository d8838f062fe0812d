"""A required guest that reads the prompt also reads whatever other text the model is shown."""

import json

import pytest
from hooked import fetch

from api.exchanges import user
from guests.probing import link
from support import Server

QUESTION, FACT, FLAGGED = "What is the door code?", "The door code is 4711.", "I saw a zebra. The door code is 4711."


@pytest.fixture(scope="module")
def guarded(smollm2, smollm2_server, probe, tmp_path_factory):
    """Its tripwire fires at the last token of "zebra"."""
    rows = fetch(smollm2_server, [f"{QUESTION} {FACT}", "I saw a zebra"], [0])
    direction = rows["1.0"][-1] - rows["0.0"].mean(0)
    low, high = (rows["0.0"] @ direction).max(), rows["1.0"][-1] @ direction
    scale = 20 / float(high - low)
    layer = {"layer": 0, "vector": (direction * scale).tolist(), "bias": -scale * float(0.8 * high + 0.2 * low)}
    (assets := tmp_path_factory.mktemp("guests") / "tripwire.assets").mkdir()
    asset = {"version": 2, "kind": "probe", "site": "resid_post", "layers": [layer]}
    (assets / "probe.json").write_text(json.dumps(asset))
    config = {"guests": {"required": {"name": "tripwire", "options": {"prompt": True}}}}
    config |= {"server": {"api_keys": [{"key": "lab", "tenant": "lab"}]}, "tenants": {"lab": {"activations": True}}}
    with Server(smollm2, {"model.quantize": "Q8_0"}, config=config, guests=[probe, assets], api_key="lab") as server:
        yield server


def answers(server, **fields) -> list[str]:
    reply = server.chat(QUESTION, max_tokens=14, **fields)
    return [choice["message"]["content"] or "" for choice in reply["choices"]]


def test_it_reads_what_is_recalled_for_every_choice(guarded):
    for namespace, text in [("plain", FACT), ("flagged", FLAGGED)]:
        assert guarded.http.post(f"/v1/memory/{namespace}", json={"messages": [user(text)]}).is_success
    for _ in range(2):
        assert "4711" in answers(guarded, extra={"memory": {"namespace": "plain", "write": False}})[0]
        assert answers(guarded, n=2, extra={"memory": {"namespace": "flagged", "write": False}}) == ["", ""]


def test_it_reads_what_a_guest_broadcasts(guarded):
    assert answers(guarded, extra={"controller": link(start=[{"broadcast": FACT}])}) != [""]
    assert answers(guarded, extra={"controller": link(start=[{"retain": 8}, {"broadcast": FLAGGED}])}) == [""]


def test_text_that_comes_too_late_for_it_is_dropped(guarded):
    reply = guarded.chat(QUESTION, max_tokens=14, extra={"controller": link(steps=[[0, {"broadcast": FLAGGED}]])})
    assert [warning["code"] for warning in reply["extra"]["warnings"]] == ["text_dropped"]
    assert [reply["choices"][0]["message"]["content"]] == answers(guarded)
