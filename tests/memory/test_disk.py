"""A write is acknowledged only if it will last, and a full disk can be emptied through the API."""

import errno
from pathlib import Path

import pytest
from remembering import FACTS, QUESTION, episodes, outcomes, recalled, send, tell, user

from api.exchanges import CHAT, refusal

# Mounts a small disk that only the server sees, and which goes with it.
ON_A_SMALL_DISK = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"']


def state(server, fact: str, namespace: str = "notes", **fields):
    """The response, whatever its status."""
    extra = {"memory": {"namespace": namespace, "recall": False}}
    return server.post(CHAT, messages=[user(fact)], max_tokens=1, extra=extra, **fields)


@pytest.mark.parametrize("replaced", [False, True], ids=["removed", "replaced"])
def test_a_write_fails_once_the_database_has_gone(serve, tiny_llama, tmp_path, replaced):
    database = tmp_path / "memory.sqlite"
    server = serve(tiny_llama, {"memory.path": str(database)})
    tell(server, "notes", FACTS[0])
    copy = database.read_bytes()
    database.unlink()
    if replaced:
        database.write_bytes(copy)
    assert refusal(state(server, FACTS[1]), 500)["code"] == "memory_error"
    assert "memory.sqlite" in server.logs() and server.chat("Hello.", max_tokens=1)


def test_a_database_that_is_moved_away_and_back_has_lost_nothing(serve, tiny_llama, tmp_path):
    database = tmp_path / "memory.sqlite"
    server = serve(tiny_llama, {"memory.path": str(database)})
    tell(server, "notes", *FACTS)
    copy = database.read_bytes()
    database.unlink()
    assert server.http.get("/v1/memory/notes").status_code == 500
    database.write_bytes(copy)
    server.stop()
    assert outcomes(serve(tiny_llama, {"memory.path": str(database)}), "notes") == FACTS


def test_a_store_that_is_only_read_holds_back_room_for_deleting(serve, tiny_llama, tmp_path):
    settings, reserve = {"memory.path": str(tmp_path / "memory.sqlite")}, tmp_path / "memory.sqlite.reserve"
    tell(serve(tiny_llama, settings), "notes", FACTS[0])
    reserve.unlink()
    assert outcomes(serve(tiny_llama, settings), "notes") == FACTS[:1]
    assert reserve.stat().st_size >= 1 << 20


def test_what_was_acknowledged_outlasts_the_removal_of_the_log(serve, tiny_llama, tmp_path):
    settings = {"memory.path": str(tmp_path / "memory.sqlite")}
    server = serve(tiny_llama, settings)
    tell(server, "notes", FACTS[0])
    (tmp_path / "memory.sqlite-wal").unlink()
    acknowledged = FACTS[:2] if state(server, FACTS[1]).status_code == 200 else FACTS[:1]
    server.process.kill()
    server.process.wait()
    assert outcomes(serve(tiny_llama, settings), "notes") == acknowledged


@pytest.fixture
def full(serve, tiny_llama, tmp_path):
    """A server with episodes in `notes` and in `bulk`, on a disk that has no byte left."""
    server = serve(tiny_llama, {"memory.path": str(tmp_path / "memory.sqlite")}, launcher=[*ON_A_SMALL_DISK, tmp_path])
    tell(server, "notes", *FACTS)
    tell(server, "bulk", *(f"Locker L{number} has the code {number * 7919}." for number in range(100)))
    with pytest.raises(OSError) as caught:
        Path(f"/proc/{server.process.pid}/root{tmp_path}/filler").write_bytes(bytes(16 << 20))
    assert caught.value.errno == errno.ENOSPC
    return server


def first_refusal(server):
    """A log that has been emptied keeps its size, so a few writes may still fit."""
    responses = (state(server, f"Shelf S{number} holds {number * 31} jars.", "jars") for number in range(200))
    return next(response for response in responses if response.status_code != 200)


def test_on_a_full_disk_a_write_gets_a_507_and_reading_goes_on(full):
    assert refusal(first_refusal(full), 507)["code"] == "memory_error"
    assert outcomes(full, "notes") == FACTS
    assert recalled(send(full, "notes", QUESTION, write=False)) == FACTS[:1]


def test_on_a_full_disk_an_episode_can_be_deleted(full):
    first_refusal(full)
    for episode in episodes(full, "notes")[:3]:
        assert full.http.delete(f"/v1/memory/notes?id={episode['id']}").json().get("deleted") == 1
    assert outcomes(full, "notes") == FACTS[3:]


def test_on_a_full_disk_deleting_a_namespace_makes_room(full):
    first_refusal(full)
    assert full.http.delete("/v1/memory/bulk").json().get("deleted") == 100
    tell(full, "notes", "The ferry leaves at dawn.")
    assert outcomes(full, "notes") == [*FACTS, "The ferry leaves at dawn."]
