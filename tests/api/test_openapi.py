"""The server against its own /openapi.json."""

import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from exchanges import CHAT, COMPLETIONS, RESPONSES, greeting

ADMIN_KEY = "admin-test-key"


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_request_and_its_reply_fit_the_specification(tiny_server, route):
    document = tiny_server.get("/openapi.json")
    operation, request = document["paths"][route]["post"], greeting(route) | {"model": tiny_server.model}
    reply = tiny_server.post(route, **request).json()
    for value, described in [(request, operation["requestBody"]), (reply, operation["responses"]["200"])]:
        jsonschema.validate(
            value, described["content"]["application/json"]["schema"] | {"components": document["components"]}
        )


def test_generated_requests_get_no_server_error(serve, tiny_llama, tmp_path):
    # A short context that does not slide bounds every reply.
    bounds = {"model.context_length": 256, "kv.overflow": "error", "server.max_n": 2}
    server = serve(tiny_llama, bounds | {"server.admin_key": ADMIN_KEY})
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--url", server.url, "--max-redirects", "0", "--header", f"Authorization: Bearer {ADMIN_KEY}"]
    command += ["--checks", "not_a_server_error", "--phases", "examples,fuzzing", "--max-examples", "50", "--seed", "1"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.get("/health")["engine"]["generated_tokens"] > 0, "no generated request reached the model"
