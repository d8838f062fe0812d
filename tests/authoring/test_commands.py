"""`ws-host guest`, and the crates that it makes."""

import json
import subprocess

import pytest

from support import ROOT, binary, run
from support.server import eventually

BUILT = ROOT / "guests/built"


@pytest.fixture
def guest(workbench, developer_env):
    return lambda *args: run("guest", *args, cwd=workbench, env=developer_env, timeout=540)


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(done):
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["controller", "gate", "memory-policy"])
def test_a_new_crate_passes_its_test_and_installs_as_its_kind(guest, workbench, developer_env, kind):
    name = f"my-{kind}"
    succeeds(guest("new", name, "--kind", kind))
    tests = subprocess.run(["cargo", "test"], cwd=workbench / name, env=developer_env, capture_output=True, text=True)
    assert "1 passed" in succeeds(tests)

    succeeds(guest("build", name, "--guests", "out"))
    assert [file.name for file in (workbench / "out").iterdir()] == [f"{name}.wasm"]
    assert f": a {kind} of " in succeeds(guest("check", f"out/{name}.wasm"))
    listed = json.loads(succeeds(guest("list", "--json", "--guests", "out")))
    assert [(row["name"], row["kind"]) for row in listed if row["source"] == "file"] == [(name, kind)]


def test_watch_installs_each_save_that_compiles(guest, workbench, developer_env):
    succeeds(guest("new", "watched"))
    source, installed, log = workbench / "watched/src/lib.rs", workbench / "out/watched.wasm", workbench / "log"
    original = source.read_text()
    command = [binary(), "guest", "build", "watched", "--watch", "--guests", "out"]
    with log.open("w") as output:
        watcher = subprocess.Popen(command, cwd=workbench, env=developer_env, stdout=output, stderr=output)
    try:
        eventually(lambda: "Watching" in log.read_text(), "the first build")
        first = installed.read_bytes()
        source.write_text(original + "this is not Rust")
        eventually(lambda: "the installed guest is unchanged" in log.read_text(), "the failed build")
        assert installed.read_bytes() == first
        source.write_text(original.replace("the limit is reached", "a second version"))
        eventually(lambda: b"a second version" in installed.read_bytes(), "the second version")
    finally:
        watcher.terminate()
        watcher.wait()


def test_a_panics_message_and_place_reach_the_client(guest, workbench, serve, tiny_llama):
    succeeds(guest("new", "nervous"))
    source = workbench / "nervous/src/lib.rs"
    source.write_text(source.read_text().replace("decode::halt(", "panic!("))
    succeeds(guest("build", "nervous", "--guests", "out"))
    server = serve(tiny_llama, guests=[workbench / "out/nervous.wasm"])
    extra = {"controller": {"name": "nervous", "options": {"limit": 1}}}
    message = server.post("/v1/completions", prompt="Hi", max_tokens=4, extra=extra).json()["error"]["message"]
    assert "nervous" in message and "the limit is reached (at src/lib.rs:" in message


def test_build_says_what_it_lacks(guest, workbench, developer_env):
    assert "has no Cargo.toml" in fails(guest("build"))
    succeeds(guest("new", "lonely"))
    without_rust = developer_env | {"PATH": str(workbench)}
    assert "needs a Rust toolchain" in fails(run("guest", "build", "lonely", cwd=workbench, env=without_rust))


def test_check_and_list_say_why_a_file_is_no_guest(guest, workbench):
    (workbench / "text.wasm").write_text("hello")
    (workbench / "half.wasm").write_bytes((BUILT / "gate/default.wasm").read_bytes()[:2000])
    assert "expected a WebAssembly component or module" in fails(guest("check", "text.wasm"))
    assert "expected a whole module" in fails(guest("check", "half.wasm"))
    table = succeeds(guest("list", "--guests", "."))
    assert "phrase-ban" in table and "expected a whole module" in table


def test_replay_shows_the_first_decision_that_differs(guest, workbench, tiny_server):
    controller = {"name": "loop-breaker", "options": {}}
    extra = {"controller": controller, "record": True}
    reply = tiny_server.chat("Hi", max_tokens=16, logit_bias={"64": 100}, extra=extra)
    (workbench / "reply.json").write_text(json.dumps(reply))

    assert "controller `loop-breaker` (the recorded code): no difference" in succeeds(guest("replay", "reply.json"))
    # The twelfth copy of a token makes a loop, which the default controller lets pass.
    report = fails(guest("replay", "reply.json", "--guest", BUILT / "controller/default.wasm"))
    assert "differs at step 11" in report and "recorded: bias" in report


def test_replay_of_a_reply_with_no_recording_says_how_to_get_one(guest, workbench, tiny_server):
    (workbench / "reply.json").write_text(json.dumps(tiny_server.chat("Hi", max_tokens=1)))
    assert '"record": true' in fails(guest("replay", "reply.json"))
