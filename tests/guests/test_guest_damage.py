"""A guest that is damaged at the start may be a guard, so nothing runs in its place."""

import pytest
from probing import PROMPT

from support import ROOT
from support.server import eventually

WHOLE = (ROOT / "guests/built/controller/default.wasm").read_bytes()
DAMAGED = {"cut-short": WHOLE[:2000], "empty": b"", "text": b"version https://git-lfs.github.com/spec/v1\n"}


def written(path, content: bytes):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def ask(server, **fields):
    return server.post("/v1/completions", prompt=PROMPT, max_tokens=1, **fields)


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_default_stops_the_start(serve, tiny_llama, tmp_path, damage):
    with pytest.raises(AssertionError, match="(?s)exited with 1.*guest `default` did not load"):
        serve(tiny_llama, guests=[written(tmp_path / "default.wasm", DAMAGED[damage])])


def test_so_do_assets_of_the_default_that_cannot_be_loaded(serve, tiny_llama, tmp_path):
    assets = written(tmp_path / "default.assets/large", bytes(2 << 20)).parent
    with pytest.raises(AssertionError, match="(?s)exited with 1.*guest `default` did not load.*assets_mib"):
        serve(tiny_llama, {"guests.limits.assets_mib": 1}, guests=[assets])


def test_a_built_in_does_not_stand_in_for_a_damaged_file_of_its_name(serve, tiny_llama, tmp_path):
    guest = written(tmp_path / "loop-breaker.wasm", DAMAGED["cut-short"])
    server = serve(tiny_llama, config={"profiles": {"safe": {"controller": "loop-breaker"}}}, guests=[guest])
    for fields in [{"extra": {"controller": "loop-breaker"}}, {"model": "any:safe"}]:
        response = ask(server, **fields)
        assert response.is_error and "guest `loop-breaker` did not load" in response.text
    assert ask(server).status_code == 200

    (server.guests_dir / guest.name).write_bytes(WHOLE)
    eventually(lambda: ask(server, model="any:safe").status_code == 200, "the mended guest to run")


def test_a_guest_does_not_run_without_assets_that_failed_to_load(serve, tiny_llama, tmp_path):
    assets = written(tmp_path / "loop-breaker.assets/large", bytes(2 << 20)).parent
    server = serve(tiny_llama, {"guests.limits.assets_mib": 1}, guests=[assets])
    extra = {"controller": "loop-breaker"}
    response = ask(server, extra=extra)
    assert response.is_error and "guests.limits.assets_mib" in response.text

    (server.guests_dir / assets.name / "large").write_text("small")
    eventually(lambda: ask(server, extra=extra).status_code == 200, "the assets to load")
