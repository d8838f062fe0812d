"""Node's stock `openai` client, on real weights."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from exchanges import OBAN_TOOL, calls

from support import TOOLS
from support.paths import required


@pytest.fixture(scope="module")
def results(smollm2_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    (folder / "node_modules").symlink_to(required(TOOLS / "node" / "node_modules"))
    script = shutil.copy(Path(__file__).with_name("node") / "client.mjs", folder)
    command = ["node", script, f"{smollm2_server.url}/v1", json.dumps(OBAN_TOOL)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("route", ["chat", "completions", "responses"])
def test_a_reply_is_the_same_streamed_or_not(results, route):
    whole, streamed = results[route]
    assert "Paris" in whole and streamed == whole


def test_the_stream_helper_assembles_a_call(results):
    assert calls(results["call"]) == [("tide", {"port": "Oban"})]


def test_a_refusal_names_its_field(results):
    assert results["refused"] == [400, "top_p"]
