"""The server against its own /openapi.json."""

import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import jsonschema
import pytest
from exchanges import CHAT, COMPLETIONS, RESPONSES, greeting

ADMIN_KEY = "admin-test-key"


def check(document: dict, value, described: dict):
    """Validates `value` against a request body or a response of the document."""
    if "$ref" in described:
        described = document["components"]["responses"][described["$ref"].rpartition("/")[2]]
    schema = described["content"]["application/json"]["schema"]
    jsonschema.validate(value, schema | {"components": document["components"]})


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_request_and_its_reply_fit_the_specification(tiny_server, route):
    document = tiny_server.get("/openapi.json")
    operation, request = document["paths"][route]["post"], greeting(route) | {"model": tiny_server.model}
    reply = tiny_server.post(route, **request).json()
    check(document, request, operation["requestBody"])
    check(document, reply, operation["responses"]["200"])


def test_the_memory_routes_and_their_refusals_fit_the_specification(tiny_server):
    document, namespace = tiny_server.get("/openapi.json"), uuid4().hex

    def call(method: str, route: str, body: dict | None = None, status: int = 200, **query) -> dict:
        operation = document["paths"][route][method]
        response = tiny_server.http.request(method, route.format(namespace=namespace), json=body, params=query)
        assert response.status_code == status, response.text
        if body and status == 200:
            check(document, body, operation["requestBody"])
        check(document, response.json(), operation["responses"][str(status)])
        return response.json()

    route, question = "/v1/memory/{namespace}", "Where did Ana move to?"
    messages = [{"role": "user", "name": "Ana", "content": "I moved to Oban."}]
    call("post", route, {"messages": messages, "time": "2024-03-05T12:00:00Z"})
    assert call("get", "/v1/memory")["data"]
    (episode,) = call("get", route)["data"]
    assert call("post", f"{route}/search", {"query": question, "top_k": 4, "since": 0})["data"]
    memory = {"namespace": namespace, "time": 1_800_000_000, "prompt_tokens": 1024}
    request = {"messages": [{"role": "user", "content": question}], "max_tokens": 1, "extra": {"memory": memory}}
    assert call("post", CHAT, request)["extra"]["recalled"]
    call("patch", route, {"text": "I moved to Mull."}, id=episode["id"])
    call("delete", route, id=episode["id"])

    call("post", route, {"mesages": messages}, status=400)
    call("post", f"{route}/search", {"query": " "}, status=400)
    call("patch", route, {"text": "I moved to Mull."}, status=404, id=episode["id"])
    call("delete", route, status=404, id=episode["id"])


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
