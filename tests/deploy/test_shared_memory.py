"""Replicas that share PostgreSQL, and replicas that do not."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
from routing import API_KEY, COMPLETIONS, SHORT, one_session_each, replica, route, served_by

from support import run
from support.postgres import Postgres, sql
from support.server import eventually

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
HEADER = {"X-Memory-Namespace": "team"}
SECRET = "The vault's code word is marmalade."


def saying(text: str) -> dict:
    return {"messages": [{"role": "user", "content": text}]}


def code(response: httpx.Response) -> tuple[int, str]:
    return response.status_code, response.json()["error"]["code"]


def listed(client: httpx.Client, namespace: str) -> list[dict]:
    episodes, has_more = [], True
    while has_more:
        after = {"after": episodes[-1]["id"]} if episodes else {}
        page = client.get(f"/v1/memory/{namespace}", params=after).raise_for_status().json()
        episodes, has_more = episodes + page["data"], page["has_more"]
    return episodes


def recalls_secret(server) -> bool:
    memory = {"namespace": "team", "write": False}
    reply = server.chat("What is the vault's code word?", max_tokens=1, extra={"memory": memory})
    return any("marmalade" in hit["text"] for hit in reply["extra"]["recalled"])


def test_without_a_shared_store_no_namespace_is_served_through_the_router(router, replicas):
    for refused in [
        router.post(CHAT, json=saying(SECRET), headers=HEADER),
        router.post(COMPLETIONS, json=SHORT | {"extra": {"memory": {"namespace": "team"}}}),
        router.post(RESPONSES, json={"input": "And?", "previous_response_id": "resp_1"}),
        router.post("/v1/memory/team", json=saying(SECRET)),
        router.post("/v1/memory/team/search", json={"query": "vault"}),
        *(router.request(method, "/v1/memory/team") for method in ["GET", "DELETE"]),
        *(router.request(method, f"{RESPONSES}/resp_1") for method in ["GET", "DELETE"]),
        router.get("/v1/memory"),
    ]:
        assert code(refused) == (400, "memory_not_shared") and "memory.url" in refused.text
    reply = router.post(RESPONSES, json={"input": "Hi.", "max_output_tokens": 1, "store": True}).json()
    assert (reply["store"], reply["extra"]["warnings"][0]["code"]) == (False, "memory_not_shared")
    assert [each.get("/v1/memory")["data"] for each in replicas] == [[], []]


def test_a_profiles_namespace_is_refused_there_too(serve, tiny_llama):
    server = serve(tiny_llama, config={"profiles": {"team": {"memory": {"namespace": "team"}}}})
    with route([server, server]) as router:
        assert code(router.post(COMPLETIONS, json=SHORT | {"model": "any:team"})) == (400, "memory_not_shared")


def test_any_replica_serves_any_stored_response(tiny_llama, postgres_url):
    with replica(tiny_llama, postgres_url) as a, replica(tiny_llama, postgres_url) as b, route([a, b]) as router:
        first, second = one_session_each(router).values()
        body = {"input": "Hi.", "max_output_tokens": 2, "store": True}
        made = router.post(RESPONSES, json=body, headers=first).json()
        path = f"{RESPONSES}/{made['id']}"
        assert router.get(path, headers=second).json() == made
        after = router.post(RESPONSES, json=body | {"previous_response_id": made["id"]}, headers=second).json()
        assert after["usage"]["input_tokens"] > made["usage"]["input_tokens"]
        served_by(router.delete(path, headers=second))
        assert code(router.get(path, headers=first)) == (404, "response_not_found")


def test_killing_a_replica_and_then_the_database_loses_no_write_and_revives_nothing(tiny_llama):
    stop, numbers, acknowledged, failures = threading.Event(), itertools.count(), [], set()

    def keep_writing(client: int):
        while not stop.is_set():
            namespace, text = f"log-{client % 2}", f"Parcel {next(numbers)} has arrived."
            path, body = f"/v1/memory/{namespace}", saying(text)
            if client >= 2:
                path, body = CHAT, body | {"max_tokens": 1, "extra": {"memory": {"namespace": namespace}}}
            try:
                status = router.post(path, json=body).status_code
            except httpx.RemoteProtocolError:
                # On a connection that was kept alive, HAProxy passes a replica's silence on.
                status = 502
            if status == 200:
                acknowledged.append((namespace, text))
            else:
                failures.add(status)
                stop.wait(0.05)

    def wait_for_writes():
        so_far = len(acknowledged)
        eventually(lambda: len(acknowledged) >= so_far + 20, "more writes")

    with ExitStack() as stack:
        database = stack.enter_context(Postgres())
        servers = [stack.enter_context(replica(tiny_llama, database.url())) for _ in range(3)]
        router, pool = stack.enter_context(route(servers)), stack.enter_context(ThreadPoolExecutor(4))
        assert len(one_session_each(router)) == 3
        served_by(router.post("/v1/memory/team", json=saying(SECRET)))
        assert all(map(recalls_secret, servers))
        stack.callback(stop.set)
        clients = [pool.submit(keep_writing, client) for client in range(4)]
        wait_for_writes()
        servers.pop(0).process.kill()
        wait_for_writes()
        (secret,) = listed(router, "team")
        served_by(router.delete("/v1/memory/team", params={"id": secret["id"]}))

        database.kill()
        for stream in [False, True]:
            body = saying("Anyone there?") | {"max_tokens": 1, "stream": stream}
            assert code(router.post(CHAT, json=body, headers=HEADER)) == (503, "memory_unavailable")
        assert code(router.get("/v1/memory/team")) == (503, "memory_unavailable")
        served_by(router.post(COMPLETIONS, json=SHORT))
        database.start()
        wait_for_writes()
        stop.set()
        for client in clients:
            client.result()

        assert failures <= {502, 503}
        for server in servers:
            stored = [(name, it["outcome"]) for name in ["log-0", "log-1"] for it in listed(server.http, name)]
            assert [stored.count(write) for write in acknowledged] == [1] * len(acknowledged)
            assert not recalls_secret(server)
            assert database.url().split(":")[2].split("@")[0] not in server.logs()


def test_export_and_import_move_a_store_to_postgresql_and_back(tiny_llama, postgres_url, tmp_path):
    def memory(*args) -> str:
        result = run("memory", *args, "--api-key", API_KEY, env={"DB": postgres_url})
        assert result.returncode == 0, result.stderr
        return result.stdout

    with replica(tiny_llama) as embedded:
        for text in [SECRET, "Zoë moved to Oban.", "A NUL \0 and a quote ' stay text."]:
            embedded.http.post("/v1/memory/team", json=saying(text)).raise_for_status()
        memory("export", "--data", embedded.data_dir, "--out", tmp_path / "first.jsonl")
    shared = ["--data", tmp_path / "unused", "--set", "memory.url=${DB}"]
    memory("import", *shared, tmp_path / "first.jsonl")
    with replica(tiny_llama, postgres_url) as server:
        assert recalls_secret(server)
    memory("export", *shared, "--out", tmp_path / "second.jsonl")
    memory("import", "--data", tmp_path / "back", tmp_path / "second.jsonl")

    def facts(lines: str) -> list:
        return [(it["outcome"], it["time"], it["role"]) for it in map(json.loads, lines.splitlines())]

    assert facts(memory("export", "--data", tmp_path / "back")) == facts((tmp_path / "first.jsonl").read_text())
    assert not (tmp_path / "unused" / "memory.sqlite").exists()


def test_a_keys_memory_reaches_its_tenant_though_the_database_was_down_at_start(serve, tiny_llama):
    with Postgres() as database:
        with replica(tiny_llama, database.url()) as before:
            before.http.post("/v1/memory/team", json=saying(SECRET)).raise_for_status()
        database.stop()
        settings = {"memory.url": database.url(), "server.api_keys": [{"key": API_KEY, "tenant": "team"}]}
        after = serve(tiny_llama, settings, api_key=API_KEY)
        assert code(after.http.delete("/v1/memory/team")) == (503, "memory_unavailable")
        database.start()
        assert [episode["outcome"] for episode in listed(after.http, "team")] == [SECRET]


def test_a_frozen_database_gives_a_503_and_then_heals(tiny_llama):
    with Postgres() as database, replica(tiny_llama, database.url()) as server:
        server.get("/v1/memory")
        postmaster = psutil.Process(database.process.pid)
        with ExitStack() as thaw:
            for process in [postmaster, *postmaster.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
                    thaw.callback(process.resume)
            assert code(server.http.get("/v1/memory")) == (503, "memory_unavailable")
        assert server.get("/v1/memory")["data"] == []


def test_a_role_without_privileges_is_told_what_to_ask_for(tiny_llama, postgres_url):
    role = f"role_{postgres_url.rpartition('/')[2]}"
    sql(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD 'secret'")
    with replica(tiny_llama, f"postgresql://{role}:secret@{postgres_url.partition('@')[2]}") as server:
        for statement in ["CREATE EXTENSION vector", "CREATE SCHEMA ws_host AUTHORIZATION ROLE"]:
            assert statement in server.http.get("/v1/memory").json()["error"]["message"]
            sql(postgres_url, statement.replace("ROLE", role))
        server.http.post("/v1/memory/team", json=saying(SECRET)).raise_for_status()
        assert recalls_secret(server)
