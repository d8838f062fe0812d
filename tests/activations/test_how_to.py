"""Follows docs/activations.md as a reader would, and checks that each step has the effect that it claims."""

import re
import shlex
from contextlib import closing
from itertools import pairwise

from support import ROOT

ADDRESS = "http://127.0.0.1:8000"


def follow(page, start_server, folder):
    """Runs the page's blocks in order, and returns the names that its Python defined."""
    names, server = {}, None
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if language == "sh":
            server = start_server(shlex.split(text), server)
        elif language == "yaml":
            (folder / "guarded.yaml").write_text(text)
        elif language == "python":
            exec(text.replace(ADDRESS, server.url), names)
    return names


def test_the_how_to_works_word_for_word(serve, smollm2, tmp_path, monkeypatch):
    (tmp_path / "evals").symlink_to(ROOT / "evals")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start_server(command, running):
        flags = dict(zip(command[2::2], command[3::2], strict=True))
        assert command[:2] == ["ws-host", "serve"] and flags.pop("--model") == "HuggingFaceTB/SmolLM2-135M-Instruct"
        guests, config = (tmp_path / flags.pop("--guests")).glob("*"), flags.pop("--config", None)
        assert not flags
        if running:
            running.stop()
        return serve(smollm2, guests=guests, config=config and tmp_path / config, port=running.port if running else 0)

    found = follow((ROOT / "docs/activations.md").read_text(), start_server, tmp_path)

    with closing(found["server"]) as client:
        assert [len(found[tone]) for tone in ("gloomy", "joyful")] == [48, 48]
        assert found["accuracy"] > 0.9

        odds = list(found["sweep"].values())
        assert odds[0] < 0 < odds[-1] and all(weaker + 1 < stronger for weaker, stronger in pairwise(odds))

        (component, effect), (component_left, effect_left) = found["plain"], found["ablated"]
        assert component > 1 and component_left < component / 1000
        assert abs(effect_left) < effect / 2

        assert found["answers"] == {"plain": " Paris", 4: " Rome", 28: " Paris"}

        (cut, reason), (whole, no_reason) = found["halted"], found["passed"]
        assert "tripwire" in reason and no_reason is None and len(cut) < len(whole)
        assert client.post("/activations", json={"input": ["Hi."], "layers": [1]}).status_code == 403
        steered = {"prompt": "Hi.", "extra": {"controller": found["ablate"]}}
        assert client.post("/completions", json=steered).status_code == 403
