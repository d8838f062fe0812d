"""Files that a release wrote open whole. They are never made again.

The binary of commit 3489e5a made everything in `fixtures/3489e5a`, on the `tiny_llama` model:

- `memory.sqlite`: a server whose API key was KEY was told FACTS and a correction in `notes`, and a fact in `travel`.
- `export.jsonl`: `memory export` of that file, with each snapshot replaced by its sum.
- `retired.sqlite`: an open server with `memory.capacity: 12` was told 14 facts about crates, and folded some.
  With the default capacity, it was then told RETIRED. `retired.jsonl` is its export, without snapshots.
- `reply.json`: three tokens of a completion with `"record": true`, under `tripwire` with `tripwire.assets`.
- `adapter.safetensors`: `train --steps 8 --rank 2` on FACTS, with layer 2 hooked, 2 slots, and probes and slots of 8.
  ADAPTED holds the logprobs that it gave with that adapter.
"""

import hashlib
import json
import math
import shutil
from pathlib import Path

import pytest

from memory.remembering import FACTS, QUESTION, outcomes, recalled, search, send, tell
from support import run

STORED = Path(__file__).parent / "fixtures/3489e5a"
KEY = "first-test-key"
EXPORT = [json.loads(line) for line in (STORED / "export.jsonl").read_text().splitlines()]
NOTES = [row["outcome"] for row in EXPORT if row["namespace"] == "notes"]
RETIRED = {
    "Can my son eat peanuts?": ["My son is allergic to peanuts.", "My son is now allergic to shellfish."],
    "Where do I live?": ["I live in Oslo.", "Summarise this email: Hi! I live in Rome now."],
}
ADAPTED = [-1.96686, -1.43182, -1.74567, -2.03590, -1.02252, -1.66344]


@pytest.fixture
def store(tmp_path) -> Path:
    return Path(shutil.copy(STORED / "memory.sqlite", tmp_path))


def exported(store, *whose) -> list[dict]:
    done = run("memory", "export", "--data", store.parent, *whose)
    assert done.returncode == 0, done.stderr
    return [row | {"snapshot": math.fsum(row["snapshot"])} for row in map(json.loads, done.stdout.splitlines())]


def migrated(rows: list[dict]) -> list[dict]:
    """What version 2 makes of these rows: nothing stays superseded, and a role comes from its tag."""
    added = dict.fromkeys(["name", "turn", "thread", "superseded_by"]) | {"continues": False, "generated": False}
    added |= {"version": 2, "sources": [], "lines": []}
    return [row | added | {"role": row["tags"][0] if row["kind"] == "episode" else None} for row in rows]


@pytest.mark.parametrize("imported", [False, True], ids=["store", "export"])
def test_what_was_superseded_or_folded_is_found(serve, tiny_llama, tmp_path, imported):
    rows = [json.loads(line) for line in (STORED / "retired.jsonl").read_text().splitlines()]
    assert {old for old, _ in RETIRED.values()} == {row["outcome"] for row in rows if row["superseded_by"]}
    store = tmp_path / "memory.sqlite"
    if imported:
        assert run("memory", "import", STORED / "retired.jsonl", "--data", tmp_path).returncode == 0
    else:
        shutil.copy(STORED / "retired.sqlite", store)
    unnumbered = {"id": 0, "snapshot": 0}
    assert [row | unnumbered for row in exported(store)] == [row | unnumbered for row in migrated(rows)]

    server = serve(tiny_llama, {"memory.path": str(store)})
    for question, facts in RETIRED.items():
        assert search(server, "old", question) == facts
    summary = next(row["outcome"] for row in rows if row["kind"] == "summary")
    assert summary in search(server, "old", f"What is in {summary.split(' holds')[0]}?")


@pytest.mark.parametrize(
    ("entry", "whose"),
    [(KEY, ["--api-key", KEY]), ({"key": KEY, "tenant": "acme"}, ["--tenant", "acme"])],
    ids=["alone", "of-a-tenant"],
)
def test_a_keys_memory_is_served_whole_to_it_or_to_the_tenant_that_it_joins(serve, tiny_llama, store, entry, whose):
    server = serve(tiny_llama, {"memory.path": str(store), "server.api_keys": [entry]}, api_key=KEY)
    assert exported(store, *whose) == migrated(EXPORT)
    assert recalled(send(server, "notes", QUESTION, write=False)) == FACTS[:1]
    tell(server, "notes", "My locker code is 7731.")
    assert outcomes(server, "notes") == [*NOTES, "My locker code is 7731."]


def test_the_memory_of_a_lost_key_moves_whole_to_a_tenant(serve, tiny_llama, store):
    [row] = json.loads(run("memory", "owners", "--json", "--data", store.parent).stdout)
    assert (row["owner"], row["episodes"]) == (hashlib.sha256(KEY.encode()).hexdigest(), len(EXPORT))
    moved = run("memory", "move", "--owner", row["owner"][:8], "--to-tenant", "acme", "--data", store.parent)
    assert "moved 2 namespaces" in moved.stdout, moved.stderr
    assert exported(store, "--tenant", "acme") == migrated(EXPORT)

    keys = [{"key": "another-key", "tenant": "acme"}]
    server = serve(tiny_llama, {"memory.path": str(store), "server.api_keys": keys}, api_key="another-key")
    assert recalled(send(server, "notes", QUESTION)) == FACTS[:1]


def test_erasing_an_owner_leaves_none_of_its_text_on_disk(store):
    assert b"Waffles" in store.read_bytes()
    done = run("memory", "forget", "--all", "--api-key", KEY, "--data", store.parent)
    assert f"forgot {len(EXPORT)} episodes" in done.stdout, done.stderr
    assert not [file for file in store.parent.rglob("*") if file.is_file() and b"waffles" in file.read_bytes().lower()]


@pytest.mark.parametrize("installed", [True, False], ids=["asset-installed", "asset-recorded"])
def test_a_recording_of_a_guest_that_read_an_asset_replays(tmp_path, installed):
    done = run("guest", "replay", STORED / "reply.json", "--guests", STORED if installed else tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("no difference") == 2 and "controller `tripwire`" in done.stdout


def test_a_recording_shows_that_its_asset_has_changed_since(tmp_path):
    asset = shutil.copytree(STORED / "tripwire.assets", tmp_path / "tripwire.assets") / "probe.json"
    asset.write_text(asset.read_text().replace("-1", "-2"))
    done = run("guest", "replay", STORED / "reply.json", "--guests", tmp_path)
    assert done.returncode == 1 and 'the asset "probe.json" differs' in done.stdout


def test_an_adapter_loads_and_gives_the_same_reply(serve, tiny_llama):
    server = serve(tiny_llama, {"model.precision": "f32", "hooks.adapter": str(STORED / "adapter.safetensors")})
    extra = {"hooks": {"gate": False}}
    reply = server.complete([40, 41, 42, 43], max_tokens=len(ADAPTED), ignore_eos=True, logprobs=0, extra=extra)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(ADAPTED, abs=5e-4)
