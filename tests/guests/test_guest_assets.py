"""A reply's digests and a replay cover a guest's assets."""

import json
from hashlib import sha256

import pytest
from probing import PROMPT, tripwire_asset

from support import ROOT, Server, run
from support.server import eventually

QUIET = tripwire_asset(-1)


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Server(tiny_llama) as server:
        (server.guests_dir / "tripwire.assets").mkdir()
        (server.guests_dir / "tripwire.assets/probe.json").write_text(QUIET)
        yield server


def recorded(server) -> dict | None:
    response = server.post(
        "/v1/completions", prompt=PROMPT, max_tokens=3, extra={"controller": "tripwire", "record": True}
    )
    return response.json() if response.is_success else None


@pytest.fixture(scope="module")
def reply(server, tmp_path_factory):
    """The file of a reply that was recorded under the asset QUIET."""
    file = tmp_path_factory.mktemp("replay") / "reply.json"
    file.write_text(json.dumps(eventually(lambda: recorded(server), "the asset to load")))
    return file


def replay(reply, folder, assets: dict[str, str], *flags):
    for name, content in assets.items():
        (folder / "tripwire.assets").mkdir(exist_ok=True)
        (folder / "tripwire.assets" / name).write_text(content)
    return run("guest", "replay", reply, "--guests", folder, *flags)


def digest(assets: dict[str, str]) -> str:
    """That of what `sha256sum` prints for the files."""
    listing = "".join(f"{sha256(assets[name].encode()).hexdigest()}  {name}\n" for name in sorted(assets))
    return sha256(listing.encode()).hexdigest()


def test_a_reply_and_the_list_of_guests_give_a_digest_that_follows_the_assets(server, reply):
    def digests(guests):
        return {guest["name"]: guest["assets_sha256"] for guest in guests}

    first = json.loads(reply.read_text())["extra"]["guests"]
    assert digests(first) == {"tripwire": digest({"probe.json": QUIET}), "default": None}

    (server.guests_dir / "tripwire.assets/notes").write_text("more")
    expected = digest({"probe.json": QUIET, "notes": "more"})
    eventually(lambda: digests(server.get("/v1/guests")["data"])["tripwire"] == expected, "the new digest")
    assert digests(recorded(server)["extra"]["guests"])["tripwire"] == expected


def test_an_asset_that_the_guest_did_not_read_makes_no_difference(reply, tmp_path):
    done = replay(reply, tmp_path, {"probe.json": QUIET, "unread": "new"})
    assert done.returncode == 0 and done.stdout.count("no difference") == 2 and "asset" not in done.stdout


@pytest.mark.parametrize(
    ("assets", "finding"),
    [
        ({"probe.json": tripwire_asset(1)}, "differs at step 0"),
        ({"probe.json": tripwire_asset(-2)}, "the same decisions"),
        ({"renamed.json": QUIET}, "differs at"),
    ],
    ids=["other-decisions", "same-decisions", "missing"],
)
def test_a_changed_asset_fails_the_replay_and_is_named(reply, tmp_path, assets, finding):
    done = replay(reply, tmp_path, assets)
    assert done.returncode == 1
    assert finding in done.stdout and 'the asset "probe.json" differs from the recorded one' in done.stdout


def test_a_guest_given_as_a_file_gets_the_installed_assets_too(reply, tmp_path):
    done = replay(
        reply, tmp_path, {"probe.json": tripwire_asset(1)}, "--guest", ROOT / "guests/built/controller/tripwire.wasm"
    )
    assert done.returncode == 1 and "differs at step 0" in done.stdout


def test_with_no_assets_installed_it_says_that_it_read_the_recorded_one(reply, tmp_path):
    done = replay(reply, tmp_path, {})
    assert done.returncode == 0 and 'the asset "probe.json" is not installed' in done.stdout


def test_assets_that_do_not_load_fail_the_replay(reply, tmp_path):
    flags = ["--guest", ROOT / "guests/built/controller/tripwire.wasm", "--set", "guests.limits.assets_mib=1"]
    done = replay(reply, tmp_path, {"probe.json": tripwire_asset(1), "large": "x" * (2 << 20)}, *flags)
    assert done.returncode == 1 and "did not load" in done.stdout + done.stderr


def test_the_admin_uploads_replaces_and_deletes_an_asset(serve, tiny_llama):
    settings = {"server.admin_key": "boss", "server.api_keys": ["client"], "guests.limits.assets_mib": 1}
    server = serve(tiny_llama, settings, api_key="client")

    def change(method, asset="probe.json", content=None, key="boss"):
        headers = {"Authorization": f"Bearer {key}"}
        return server.http.request(method, f"/v1/guests/tripwire/assets/{asset}", content=content, headers=headers)

    def generate():
        return server.post("/v1/completions", prompt=PROMPT, max_tokens=1, extra={"controller": "tripwire"}).json()

    assert change("PUT", content=QUIET).json()["assets_sha256"] == digest({"probe.json": QUIET})
    assert generate()["extra"]["halt_reason"] is None
    for method in ("PUT", "DELETE"):
        assert change(method, content=QUIET, key="client").status_code == 403
        for name in ("..%2Fescaped", ".hidden"):
            assert change(method, name, QUIET).status_code == 400
    assert change("PUT", "large", bytes(2**20 + 1)).status_code == 413
    assert "assets_mib" in change("PUT", "large", bytes(2**20)).json()["error"]["message"]
    assert [file.name for file in server.guests_dir.rglob("*")] == ["tripwire.assets", "probe.json"]

    change("PUT", content=tripwire_asset(1).ljust(2**20)).raise_for_status()
    assert generate()["extra"]["halt_reason"].startswith("tripwire")
    assert change("DELETE").json()["deleted"]
    assert generate()["error"]["code"] == "guest_refused"
    assert change("DELETE").json()["error"]["code"] == "asset_not_found"
