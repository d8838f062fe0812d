"""`ws-host memory`, on the database of a server that is running."""

import json

from remembering import FACTS, QUESTION, episodes, outcomes, recalled, send, tell

from support import run


def memory(server, *args) -> str:
    result = run("memory", *args, "--set", f"memory.path={json.dumps(str(server.data_dir / 'memory.sqlite'))}")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_an_export_brings_a_forgotten_namespace_back(tiny_server, namespace, tmp_path):
    for fact in FACTS:
        send(tiny_server, namespace, fact)
    assert json.loads(memory(tiny_server, "list", "--namespace", namespace, "--json")) == episodes(
        tiny_server, namespace
    )
    backup = tmp_path / "backup.jsonl"
    memory(tiny_server, "export", "--namespace", namespace, "--out", backup)
    assert all(row["snapshot"] for row in map(json.loads, backup.read_text().splitlines()) if row["role"] == "user")

    memory(tiny_server, "forget", "--namespace", namespace)
    assert recalled(send(tiny_server, namespace, QUESTION, write=False)) == []

    memory(tiny_server, "import", backup)
    assert recalled(send(tiny_server, namespace, QUESTION, write=False)) == FACTS[:1]
    memory(tiny_server, "import", backup)
    assert outcomes(tiny_server, namespace) == FACTS


def test_the_route_pages_through_episodes_from_the_newest(tiny_server, namespace):
    tell(tiny_server, namespace, *FACTS)
    first = tiny_server.get(f"/v1/memory/{namespace}?limit=3")
    second = tiny_server.get(f"/v1/memory/{namespace}?limit=3&after={first['data'][-1]['id']}")
    assert (first["total"], first["has_more"], second["has_more"]) == (4, True, False)
    assert [episode["outcome"] for episode in first["data"] + second["data"]] == FACTS[::-1]
