"""Follows docs/guests.md and docs/guards.md as a reader would."""

import json
import os
import re
import subprocess
from pathlib import Path

from support import ROOT
from support.server import eventually

ADDRESS = "http://127.0.0.1:8000"


def blocks(heading, page="guests.md"):
    """The language and text of each code block in a section."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)


def apply(diff, source):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] in signs) for signs in ("- ", "+ "))
    assert source.read_text().count(before) == 1
    source.write_text(source.read_text().replace(before, after))


class Reader:
    """Types the guide's blocks. Its server has the default guests folder and port; only the port is rewritten."""

    def __init__(self, server, workbench, env):
        self.server, self.workbench, self.env, self.output = server, workbench, env, ""
        self.guests_dir = server.guests_dir
        data = Path(env["XDG_DATA_HOME"]) / "ws-host"
        data.mkdir(parents=True)
        (data / "guests").symlink_to(server.guests_dir)

    def shell(self, script):
        env = self.env
        if "curl" in script:
            assert ADDRESS in script
            script, env = script.replace(ADDRESS, self.server.url), env | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(["bash", "-ec", script], cwd=self.workbench, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.output = done.stdout
        if "guest build" in script:
            # Stands in for the moment that a reader takes to type the next command.
            sha256 = re.search(r"SHA-256 (\w+)", self.output)[1]
            eventually(lambda: sha256 in self.server.http.get("/v1/guests").text, "the new version")
        return self.output

    def follow(self, crate, steps):
        source = self.workbench / crate / "src/lib.rs"
        for language, text in steps:
            if language == "rust":
                source.write_text(text)
            elif language == "diff":
                apply(text, source)
            elif language == "text":
                assert text.strip().strip("…") in self.output
            else:
                self.shell(text)


def test_the_guide_works_word_for_word_with_no_restart(serve, tiny_llama, workbench, developer_env):
    reader, source = Reader(serve(tiny_llama), workbench, developer_env), workbench / "greeter/src/lib.rs"
    steps = blocks("Write your first guest")
    assert [language for language, _ in steps] == ["sh", "rust", "sh", "sh", "text", "diff", "sh", "sh", "text"]
    reader.follow("greeter", steps)

    [(_, unit_test)] = blocks("Testing")
    source.write_text(f"{source.read_text()}\n{unit_test}")
    assert "the_reply_opens_with_the_greeting ... ok" in reader.shell("cd greeter && cargo test")


def test_the_guides_guard_keeps_a_code_from_the_client(serve, smollm2, workbench, developer_env):
    reader = Reader(serve(smollm2, {"model.quantize": "Q8_0"}), workbench, developer_env)
    *building, (_, config), request, halted = blocks("Write a guard")
    reader.follow("no-codes", [*building, request])
    assert "481516" in reader.output

    (workbench / "guarded.yaml").write_text(config)
    guard = [reader.guests_dir / "no-codes.wasm"]
    reader.server = serve(smollm2, {"model.quantize": "Q8_0"}, config=workbench / "guarded.yaml", guests=guard)
    reader.follow("no-codes", [request, halted])
    assert not re.search(r"\d", json.loads(reader.output)["choices"][0]["message"]["content"])


def test_the_guides_search_is_no_longer_than_the_greedy_reply(serve, smollm2, workbench, developer_env):
    reader = Reader(serve(smollm2, {"model.precision": "f32"}), workbench, developer_env)
    steps = blocks("Write a search")
    reader.follow("brief", steps)
    searched = json.loads(reader.output)
    greedy = json.loads(reader.shell(steps[-2][1].replace('"brief"', '"default"')))
    length = searched["usage"]["completion_tokens"] - searched["extra"]["discarded_tokens"]
    assert 0 < length <= greedy["usage"]["completion_tokens"]


def test_the_guard_in_the_guide_works_word_for_word(serve, smollm2, smollm2_server, tmp_path):
    def shell(script, server):
        command = ["bash", "-ec", script.replace(ADDRESS, server.url)]
        env = os.environ | {"no_proxy": "127.0.0.1"}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    config, request, scrape, counted = (text for _, text in blocks("Require a guest", "guards.md"))
    (tmp_path / "guarded.yaml").write_text(config)
    guarded = serve(smollm2, {"model.quantize": "Q8_0"}, config=tmp_path / "guarded.yaml")
    assert "Kestrel" in shell(request, smollm2_server)
    reply = shell(request, guarded)
    assert "finish_reason" in reply and "kestrel" not in reply.lower()
    assert counted.strip() in shell(scrape, guarded)
