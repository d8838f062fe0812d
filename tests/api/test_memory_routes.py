"""How a request names a namespace, and /v1/memory/NAMESPACE."""

import pytest
from exchanges import CHAT, greeting, refusal, user

from support import Server

FACTS = [
    "The ferry to Oban leaves at 06:40.",
    "My locker code is 7731.",
    "The invoice for the roof came to 2,900 pounds.",
    "Our staging database is called heron-12.",
    "I am allergic to walnuts.",
]


@pytest.fixture(scope="module")
def keyed(tiny_llama):
    with Server(tiny_llama, {"server.api_keys": ["first", "second"]}, api_key="first") as server:
        yield server


def state(server, namespace: str, fact: str) -> dict:
    return server.chat(fact, max_tokens=1, extra={"memory": {"namespace": namespace, "recall": False}})["extra"]


def test_pages_run_from_the_newest_episode_to_the_oldest(keyed):
    for fact in FACTS:
        assert state(keyed, "paged", fact)["remembered"] == 1
        # Another namespace takes the ids between.
        state(keyed, "between", fact)
    pages = [keyed.get("/v1/memory/paged?limit=2")]
    while pages[-1]["has_more"]:
        pages.append(keyed.get(f"/v1/memory/paged?limit=2&after={pages[-1]['data'][-1]['id']}"))
    assert [(len(page["data"]), page["total"]) for page in pages] == [(2, 5), (2, 5), (1, 5)]
    episodes = [episode for page in pages for episode in page["data"]]
    for episode, fact in zip(episodes, reversed(FACTS), strict=True):
        assert fact in episode["goal"] + episode["decision"] + episode["outcome"]


def test_only_its_own_key_erases_an_episode_or_a_namespace(keyed):
    for fact in FACTS[:3]:
        state(keyed, "erased", fact)
    route, other = "/v1/memory/erased", {"Authorization": "Bearer second"}
    newest, *rest = keyed.get(route)["data"]
    assert keyed.http.get(route, headers=other).json()["data"] == []
    assert keyed.http.delete(route, headers=other).json()["deleted"] == 0
    assert refusal(keyed.http.delete(f"{route}?id={newest['id']}", headers=other), 404)["code"] == "episode_not_found"
    assert keyed.http.delete(f"{route}?id={newest['id']}").json()["deleted"] == 1
    # A misspelt key must not be read as "everything".
    assert "ids" in refusal(keyed.http.delete(f"{route}?ids=1"))["message"]
    assert keyed.get(route)["data"] == rest
    assert keyed.http.delete(route).json()["deleted"] == 2
    assert keyed.get(route)["total"] == 0


@pytest.mark.parametrize(("path", "param"), [("a b", "namespace"), ("a?limit=0", "limit"), ("a?after=x", "query")])
def test_a_bad_listing_is_refused_by_name(keyed, path, param):
    assert refusal(keyed.http.get(f"/v1/memory/{path}"))["param"] == param


def test_a_header_names_the_namespace_unless_extra_does(keyed):
    def send(**fields):
        body = {"messages": [user(FACTS[0])], "max_tokens": 1, **fields}
        return keyed.http.post(CHAT, json=body, headers={"X-Memory-Namespace": "header"}).json()["extra"]

    send(extra={"memory": {"namespace": "body"}})
    assert [keyed.get(f"/v1/memory/{name}")["total"] for name in ["header", "body"]] == [0, 1]
    policy = send()["guests"][-1]
    assert keyed.get("/v1/memory/header")["total"] == 1
    assert (policy["kind"], len(policy["sha256"])) == ("memory-policy", 64)


def test_a_write_that_fails_is_an_error_in_place_of_the_replys_end(serve, tiny_llama, tmp_path):
    (tmp_path / "file").touch()
    server = serve(tiny_llama, {"memory.path": str(tmp_path / "file" / "memory.sqlite")})
    extra = {"memory": {"namespace": "notes", "recall": False}}
    request = {"messages": [user(FACTS[0])], "max_tokens": 3, "extra": extra}
    assert refusal(server.post(CHAT, **request), 500)["code"] == "memory_error"
    *chunks, failure, _ = server.stream(CHAT, **request)
    assert failure["error"]["code"] == "memory_error"
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])
    assert server.post(CHAT, **greeting(CHAT)).status_code == 200
