"""Follows docs/guests.md and docs/guards.md as a reader would."""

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


def test_the_guide_works_word_for_word_with_no_restart(serve, tiny_llama, workbench, developer_env):
    server = serve(tiny_llama)
    # The guide's server has the default guests folder and port. Only the port is rewritten.
    data = Path(developer_env["XDG_DATA_HOME"]) / "ws-host"
    data.mkdir(parents=True)
    (data / "guests").symlink_to(server.guests_dir)
    source = workbench / "greeter/src/lib.rs"

    def shell(script):
        env = developer_env
        if "curl" in script:
            assert ADDRESS in script
            script, env = script.replace(ADDRESS, server.url), env | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(["bash", "-ec", script], cwd=workbench, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    steps = blocks("Write your first guest")
    assert [language for language, _ in steps] == ["sh", "rust", "sh", "sh", "text", "diff", "sh", "sh", "text"]
    output = ""
    for language, text in steps:
        if language == "rust":
            source.write_text(text)
        elif language == "diff":
            apply(text, source)
        elif language == "text":
            assert text.strip().strip("…") in output
        else:
            output = shell(text)
            if "guest build" in text:
                # Stands in for the moment that a reader takes to type the next command.
                sha256 = re.search(r"SHA-256 (\w+)", output)[1]
                eventually(lambda sha256=sha256: sha256 in server.http.get("/v1/guests").text, "the new version")

    [(_, unit_test)] = blocks("Testing")
    source.write_text(f"{source.read_text()}\n{unit_test}")
    assert "the_reply_opens_with_the_greeting ... ok" in shell("cd greeter && cargo test")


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
