"""The example in a second language."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

EXAMPLE = "guests/examples/python"


def test_the_python_example_builds_as_its_readme_says_and_ends_a_reply(serve, smollm2, workbench):
    shutil.copytree(ROOT / "wit", workbench / "wit")
    example = shutil.copytree(ROOT / EXAMPLE, workbench / EXAMPLE)
    program, *args = shlex.split((example / "README.md").read_text().split("```sh\n")[1].split("```")[0])
    subprocess.run([Path(sys.executable).with_name(program), *args], cwd=example, check=True)
    server = serve(smollm2, {"model.quantize": "Q8_0"}, guests=[example / "sentences.wasm"])

    def story(**fields):
        return server.complete("Once upon a time", max_tokens=64, **fields)["choices"][0]["text"]

    whole, cut = story(), story(extra={"controller": "sentences"})
    assert cut.endswith((".", "!", "?")) and whole.startswith(cut) and len(cut) < len(whole)

    controller = {"name": "sentences", "options": {"sentences": 0}}
    refused = server.post("/v1/completions", prompt="Once", extra={"controller": controller})
    assert refused.status_code == 400 and "a whole number above 0" in refused.text
