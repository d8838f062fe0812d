"""A recorded request replays with no server, model or assets."""

import json

import pytest
from probing import PRINTABLE, PROMPT, scripted, stamped

from support import run


def replay(folder, document, *args):
    (folder / "saved.json").write_text(json.dumps(document))
    return run("guest", "replay", folder / "saved.json", "--data", folder, *args)


def test_a_reply_holds_recordings_only_on_request(probe_server):
    assert "recordings" not in probe_server.complete(PROMPT, max_tokens=1)["extra"]
    recordings = probe_server.complete(PROMPT, max_tokens=1, extra={"record": True})["extra"]["recordings"]
    assert sorted((each["kind"], each["version"]) for each in recordings) == [("controller", 1), ("gate", 1)]


def test_the_built_ins_replay_from_a_saved_reply(probe_server, tmp_path):
    result = replay(tmp_path, probe_server.complete(PROMPT, max_tokens=8, extra={"record": True}))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("no difference") == 2


def test_a_run_that_uses_every_sort_of_import_replays_alike(probe_server, probe, tmp_path):
    extra = scripted(
        start=["request", {"asset": "greeting"}, {"encode": "é"}, {"withhold": 3}, {"broadcast": "é"}, PRINTABLE],
        steps=[
            [0, {"residual": 1}],
            [0, {"probe": 5}],
            [0, "slots"],
            [0, {"offer": [0.1, -1e-20] * 64}],
            [1, {"gain": [1, 0.3]}],
            [1, {"retain": 2}],
            [1, {"recall": "the mill"}],
            [1, {"steer": [1, [0.1, -1e-20] * 32]}],
            [2, {"say": "so"}],
            [4, {"rewind": 2}],
            [4, "observe"],
            [6, {"halt": "enough"}],
        ],
        finish=["request", {"remember": {"outcome": "It is red.", "tags": ["door"]}}],
    )
    reply = probe_server.chat("Hello", extra=extra | {"record": True})
    result = replay(tmp_path, reply, "--guest", probe)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no difference in 11 calls" in result.stdout


@pytest.mark.parametrize("decision", ["halt", "broadcast", "recall"])
def test_a_changed_decision_is_shown_with_its_step(probe_server, probe, tmp_path, decision):
    extra = scripted(start=[PRINTABLE], steps=[[3, {decision: "enough"}]]) | {"record": True}
    recordings = probe_server.complete(PROMPT, max_tokens=6, extra=extra)["extra"]["recordings"]
    recording = next(each for each in recordings if each["kind"] == "controller")
    start = recording["calls"][0]["export"]["start"]
    start["options"] = start["options"].replace("enough", "plenty")

    result = replay(tmp_path, recording, "--guest", probe)
    assert result.returncode != 0
    assert f'differs at step 3\n  recorded: {decision} "enough"\n  found:    {decision} "plenty"' in result.stdout


def test_a_read_that_was_not_recorded_is_named(serve, tiny_llama, stamp, tmp_path):
    guest = tmp_path / "stamp.wasm"
    guest.write_bytes(stamp(1))
    fields = stamped()
    fields["extra"]["record"] = True
    reply = serve(tiny_llama, guests=[guest]).complete(**fields)

    guest.write_bytes(stamp(2))
    result = replay(tmp_path, reply, "--guest", guest)
    assert result.returncode != 0
    assert 'cannot answer encode "0002"' in result.stdout
