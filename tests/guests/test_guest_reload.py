"""Guests and settings change under a running server."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from probing import PROMPT, await_version, listed, said, stamped, stream_around, text_of

from support.server import eventually

ADMIN_KEY = "admin-key-for-tests"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture
def server(serve, tiny_llama, stamp):
    """It has version 1 of `stamp`."""
    server = serve(tiny_llama, {"server.admin_key": ADMIN_KEY})
    (server.guests_dir / "stamp.wasm").write_bytes(stamp(1))
    await_version(server, stamp(1))
    return server


def await_saying(server, text):
    eventually(lambda: said(server) == text, f"the guest to say {text}")


def save_by_rename(path, content: bytes):
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)


def test_a_file_can_be_overwritten_renamed_over_and_deleted(server, stamp):
    path = server.guests_dir / "stamp.wasm"
    assert said(server) == "0001"
    path.write_bytes(stamp(2))
    await_saying(server, "0002")
    save_by_rename(path, stamp(3))
    await_saying(server, "0003")
    path.unlink()
    await_saying(server, None)
    assert not listed(server)


def test_a_half_written_file_keeps_the_last_good_version(server, stamp):
    content = stamp(2)
    with open(server.guests_dir / "stamp.wasm", "wb", buffering=0) as file:
        file.write(content[:5000])
        assert "expected" in eventually(lambda: listed(server)["error"], "the error to be listed")
        assert said(server) == "0001"
        file.write(content[5000:])
    await_saying(server, "0002")
    assert listed(server)["error"] is None


def test_a_kubernetes_symlink_swap_is_noticed(server, stamp):
    folder = server.guests_dir

    def publish(version):
        (folder / f"..{version}").mkdir()
        (folder / f"..{version}" / "stamp.wasm").write_bytes(stamp(version))
        (folder / "..data_tmp").symlink_to(f"..{version}")
        (folder / "..data_tmp").replace(folder / "..data")

    publish(2)
    (folder / "stamp.wasm").unlink()
    (folder / "stamp.wasm").symlink_to("..data/stamp.wasm")
    await_saying(server, "0002")
    publish(3)
    shutil.rmtree(folder / "..2")
    await_saying(server, "0003")


def test_the_folder_can_vanish_and_come_back(server, stamp, tmp_path):
    shutil.rmtree(server.guests_dir)
    await_saying(server, None)
    server.guests_dir.mkdir()
    (tmp_path / "elsewhere.wasm").write_bytes(stamp(2))
    (server.guests_dir / "stamp.wasm").symlink_to(tmp_path / "elsewhere.wasm")
    await_saying(server, "0002")
    (tmp_path / "elsewhere.wasm").write_bytes(stamp(3))
    await_saying(server, "0003")


def test_a_running_request_keeps_its_code_and_assets(server, stamp):
    asset = server.guests_dir / "stamp.assets" / "suffix"
    asset.parent.mkdir()
    asset.write_text("a")
    await_saying(server, "0001a")

    def swap():
        asset.write_text("b")
        server.http.put("/v1/guests/stamp", content=stamp(2), headers=ADMIN).raise_for_status()
        await_saying(server, "0002b")

    assert text_of(stream_around(server, swap, **stamped(400))) == "0001a" * 400


def test_put_and_delete_need_the_admin_key(server, stamp):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert server.http.put("/v1/guests/stamp", content=stamp(2), headers=headers).status_code == 401
        assert server.http.delete("/v1/guests/stamp", headers=headers).status_code == 401
    assert server.http.put("/v1/guests/stamp", content=b"not wasm", headers=ADMIN).status_code == 400
    assert said(server) == "0001"

    assert server.http.put("/v1/guests/stamp", content=stamp(2), headers=ADMIN).json() == listed(server)
    assert said(server) == "0002"
    assert [path.read_bytes() for path in server.guests_dir.iterdir()] == [stamp(2)]

    assert server.http.delete("/v1/guests/stamp", headers=ADMIN).status_code == 200
    assert said(server) is None
    assert server.http.delete("/v1/guests/stamp", headers=ADMIN).status_code == 404


def test_put_and_delete_are_off_without_an_admin_key(tiny_server, stamp):
    assert tiny_server.http.put("/v1/guests/stamp", content=stamp(1), headers=ADMIN).status_code == 403
    assert tiny_server.http.delete("/v1/guests/stamp", headers=ADMIN).status_code == 403


def test_a_config_change_applies_live_and_logs_what_needs_a_restart(serve, tiny_llama, stamp, tmp_path):
    config, guest = tmp_path / "config.json", tmp_path / "stamp.wasm"
    config.write_text("{}")
    guest.write_bytes(stamp(1))
    server = serve(tiny_llama, config=config, guests=[guest])

    settings = {"profiles": {"stamped": stamped()["extra"]}, "server": {"max_concurrency": 3}}
    save_by_rename(config, json.dumps(settings).encode())
    profile = {"model": f"{server.model}:stamped", "prompt": PROMPT}
    eventually(lambda: server.post("/v1/completions", **profile).status_code == 200, "the profile")
    assert server.complete(**profile)["choices"][0]["text"] == "0001"
    assert "server.max_concurrency has changed" in server.logs()

    config.write_text('{"guests": {"limit": {}}}')
    eventually(lambda: "the config was not reloaded" in server.logs(), "the bad config to be logged")
    assert server.complete(**profile)["choices"][0]["text"] == "0001"

    config.write_text(json.dumps({"guests": {"limits": {"start_fuel": 10}}}))
    eventually(lambda: "start_fuel" in server.post("/v1/completions", **stamped()).text, "the new limit")


def test_sighup_reads_the_config_again_even_if_it_has_not_changed(serve, tiny_llama, tmp_path):
    config = tmp_path / "config.json"
    config.write_text("{}")
    server = serve(tiny_llama, config=config)

    def complaints():
        return server.logs().count("the config was not reloaded")

    save_by_rename(config, b'{"no_such_key": 1}')
    before = eventually(complaints, "the bad config to be logged")
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: complaints() > before, "the config to be read again")
    assert server.http.get("/health").status_code == 200


def test_200_swaps_under_streams_lose_no_request_mix_no_versions_and_leak_no_memory(server, stamp):
    done = threading.Event()
    process = psutil.Process(server.process.pid)

    def client():
        versions = set()
        while not done.wait(0.02):
            events = server.stream("/v1/completions", **stamped(10))
            text = text_of(events)
            assert events[-1] == "[DONE]" and len(text) == 40 and text == text[:4] * 10
            versions.add(text[:4])
        return versions

    def swap(versions):
        for version in versions:
            if version % 10:
                server.http.put("/v1/guests/stamp", content=stamp(version), headers=ADMIN).raise_for_status()
            else:
                save_by_rename(server.guests_dir / "stamp.wasm", stamp(version))
                await_version(server, stamp(version))
        return process.memory_info().rss

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            warm = swap(range(2, 62))
            final = swap(range(62, 202))
        finally:
            done.set()
        seen = set().union(*(future.result() for future in clients))

    assert len(seen) > 20 and said(server) == "0201"
    # A loaded version is larger than its file, so keeping even half of them would cost more than this.
    assert final - warm < 16 << 20 < 70 * len(stamp(0))
