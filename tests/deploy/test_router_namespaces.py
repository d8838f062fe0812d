"""A namespace's requests reach its one replica, or fail."""

import json
import re
from urllib.parse import quote

import pytest
from routing import (
    API_KEY,
    COMPLETIONS,
    CONFIG,
    NAMES,
    SHORT,
    naming,
    one_namespace_each,
    owner,
    replica,
    route,
    served_by,
)

from support import run
from support.server import eventually

HEADER = "X-Memory-Namespace"
LARGEST_BODY = 1 << 20


def padded(namespace: str, size: int) -> bytes:
    """A body of this size, with the namespace at its end."""
    bare = len(json.dumps(SHORT | {"user": ""} | naming(namespace)))
    return json.dumps(SHORT | {"user": "x" * (size - bare)} | naming(namespace)).encode()


def test_the_header_the_path_and_the_body_lead_to_one_replica(router):
    owners = set()
    for namespace in [f"user:{number}@site.example" for number in range(12)]:
        found = {
            owner(router, namespace),
            served_by(router.get(f"/v1/memory/{quote(namespace, safe='')}?limit=1")),
            served_by(router.delete(f"/v1/memory/{namespace}")),
            served_by(router.post(COMPLETIONS, json=SHORT | naming(None), headers={HEADER: namespace})),
            served_by(router.post(COMPLETIONS, json=SHORT | naming(namespace))),
            served_by(router.post(COMPLETIONS, content=json.dumps(naming(namespace) | SHORT, indent=2))),
        }
        assert len(found) == 1, namespace
        owners |= found
    assert owners == set(NAMES)


def test_the_body_and_the_path_go_over_the_header(router):
    first, second = (one_namespace_each(router)[name] for name in NAMES)
    assert served_by(router.post(COMPLETIONS, json=SHORT | naming(first), headers={HEADER: second})) == "replica-1"
    assert served_by(router.get(f"/v1/memory/{first}", headers={HEADER: second})) == "replica-1"


def test_a_namespace_elsewhere_in_the_body_is_not_taken_for_the_requests(router):
    first, second = (one_namespace_each(router)[name] for name in NAMES)
    decoys = {"user": json.dumps(naming(second)), "other": naming(second), "namespace": second}
    assert served_by(router.post(COMPLETIONS, json=SHORT | decoys | naming(first))) == "replica-1"
    trailing = SHORT | {"extra": {"memory": {}}, "other": [{"memory": 1}, {"namespace": second}]}
    assert router.post(COMPLETIONS, json=trailing, headers={HEADER: first}).headers["x-replica"] == "replica-1"
    quoting = SHORT | {"user": decoys["user"]}
    assert {served_by(router.post(COMPLETIONS, json=quoting)) for _ in range(10)} == set(NAMES)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_is_read_to_its_end_or_refused(router, chunked):
    def post(body: bytes):
        pieces = (body[start : start + 5000] for start in range(0, len(body), 5000))
        return router.post(COMPLETIONS, content=pieces if chunked else body)

    for name, namespace in one_namespace_each(router).items():
        assert [served_by(post(padded(namespace, LARGEST_BODY))) for _ in range(2)] == [name] * 2
    for size in [LARGEST_BODY + 1, 2 * LARGEST_BODY]:
        refused = post(padded("large", size))
        assert (refused.status_code, refused.json()["error"]["code"]) == (413, "body_too_large")


def test_a_body_too_deep_for_the_router_must_use_the_header(router):
    deep = SHORT | {"other": json.loads("[" * 40 + "]" * 40)}
    for name, namespace in one_namespace_each(router).items():
        refused = router.post(COMPLETIONS, json=deep | naming(namespace))
        assert refused.status_code == 400 and HEADER in refused.json()["error"]["message"]
        assert served_by(router.post(COMPLETIONS, json=deep | naming(None), headers={HEADER: namespace})) == name


def test_a_lost_replicas_namespaces_are_refused_and_the_rest_is_served(tiny_llama, replicas, capfd):
    with replica(tiny_llama) as lost, route([lost, replicas[1]]) as router:
        namespaces = one_namespace_each(router)
        lost.process.kill()
        lost.process.wait()
        assert {served_by(router.post(COMPLETIONS, json=SHORT)) for _ in range(4)} == {"replica-2"}
        eventually(lambda: "any/replica-1 is DOWN" in "".join(capfd.readouterr()), "a health check to fail")
        refused = router.post(COMPLETIONS, json=SHORT | naming(namespaces["replica-1"]))
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "replica_unavailable")
        assert refused.headers["x-replica"] == "replica-1" and int(refused.headers["retry-after"]) > 0
        assert owner(router, namespaces["replica-2"]) == "replica-2"


def test_a_new_replica_takes_namespaces_and_no_others_move(router, replicas, tmp_path):
    def with_third(line: re.Match) -> str:
        return line[0] + line[0].replace("-2", "-3").replace("_2", "_3").replace("id 2", "id 3")

    grown = tmp_path / "haproxy.cfg"
    grown.write_text(re.sub(r" *server replica-2 .*\n", with_third, CONFIG.read_text()))
    # Only the routing matters here, so the third is the first under another name.
    with route([*replicas, replicas[0]], grown) as larger:
        pairs = [(owner(router, f"team-{number}"), owner(larger, f"team-{number}")) for number in range(90)]
    moved = [after for before, after in pairs if after != before]
    assert set(moved) == {"replica-3"} and 15 <= len(moved) <= 45


def test_a_namespace_is_stored_on_its_owner_and_moves_by_export_and_import(router, replicas, tmp_path):
    def memory(server, *args):
        result = run("memory", *args, "--namespace", namespace, "--data", server.data_dir, "--api-key", API_KEY)
        assert result.returncode == 0, result.stderr

    namespace, fact, file = one_namespace_each(router)["replica-1"], "My locker code is 7731.", tmp_path / "moved.jsonl"
    path = f"/v1/memory/{namespace}"
    router.delete(path).raise_for_status()
    body = {"messages": [{"role": "user", "content": fact}], "max_tokens": 1}
    served_by(router.post("/v1/chat/completions", json=body, headers={HEADER: namespace}))
    stored = [episode["outcome"] for episode in replicas[0].get(path)["data"]]
    assert (stored[-1], replicas[1].get(path)["total"]) == (fact, 0)

    with route(replicas[::-1]) as swapped:
        assert swapped.get(path).json()["total"] == 0
        memory(replicas[0], "export", "--out", file)
        memory(replicas[1], "import", file)
        memory(replicas[0], "forget")
        assert [episode["outcome"] for episode in swapped.get(path).json()["data"]] == stored
    assert replicas[0].get(path)["total"] == 0
