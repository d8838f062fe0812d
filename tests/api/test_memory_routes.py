"""How a request names a namespace, and the routes under /v1/memory."""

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
    return server.http.post(f"/v1/memory/{namespace}", json={"messages": [user(fact)]}).json()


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
    assert [keyed.get(f"/v1/memory/{name}")["total"] > 0 for name in ["header", "body"]] == [False, True]
    policy = send()["guests"][-1]
    assert keyed.get("/v1/memory/header")["data"][-1]["outcome"] == FACTS[0]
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


def test_a_history_is_stored_with_its_time_roles_and_names_but_not_its_instructions(keyed):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "name": "Ada", "content": [{"type": "text", "text": "When is high water?"}]},
        {"role": "assistant", "reasoning": "I should look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "06:40"},
        {"role": "assistant", "content": "At 06:40."},
    ]
    reply = keyed.http.post("/v1/memory/history", json={"messages": messages, "time": "2024-03-05T13:00:00+01:00"})
    assert reply.json() == {"remembered": 3}
    rows = keyed.get("/v1/memory/history")["data"][::-1]
    assert [(row["role"], row["name"], row["decision"], row["outcome"], row["time"]) for row in rows] == [
        ("user", "Ada", "", "When is high water?", 1709640000),
        ("tool", None, "tide({})", "06:40", 1709640000),
        ("assistant", None, "", "At 06:40.", 1709640000),
    ]


def test_a_search_gives_what_a_request_recalls_within_any_times(keyed):
    for day, code in enumerate([1111, 2222, 3333], 1):
        body = {"messages": [user(f"My locker code is {code}.")], "time": f"2024-03-0{day}T12:00:00Z"}
        keyed.http.post("/v1/memory/searched", json=body)
    question = "What is my locker code?"

    def search(**fields):
        return keyed.http.post("/v1/memory/searched/search", json={"query": question} | fields).json()["data"]

    reply = keyed.chat(question, max_tokens=1, extra={"memory": {"namespace": "searched", "write": False}})
    assert search() == reply["extra"]["recalled"] and [hit["text"][-5:-1] for hit in search()] == [
        "1111",
        "2222",
        "3333",
    ]
    [hit] = search(since="2024-03-02T00:00:00Z", until=1709380800)
    assert (hit["text"], hit["why"]["relevance"]) == ("My locker code is 2222.", 1)
    assert len(search(top_k=1)) == 1


def test_a_correction_replaces_the_text_and_takes_the_reply_along(keyed):
    messages = [user(FACTS[1]), {"role": "assistant", "content": "7731, noted."}]
    keyed.http.post("/v1/memory/corrected", json={"messages": messages})
    old = keyed.get("/v1/memory/corrected")["data"][-1]
    route, new = f"/v1/memory/corrected?id={old['id']}", "My locker code is 1377."
    other = keyed.http.patch(route, json={"outcome": new}, headers={"Authorization": "Bearer second"})
    assert refusal(other, 404)["code"] == "episode_not_found"
    assert keyed.http.patch(route, json={"outcome": new}).json() == old | {"outcome": new, "deleted": 1}
    assert keyed.get("/v1/memory/corrected")["data"] == [old | {"outcome": new}]
    assert not [
        file for file in keyed.data_dir.rglob("memory*") if file.is_file() and b"7731, noted" in file.read_bytes()
    ]


def test_a_key_lists_and_searches_only_its_own_namespaces(keyed):
    state(keyed, "own", FACTS[1])
    other = {"Authorization": "Bearer second"}
    assert {"name": "own", "episodes": 1, "superseded": 0} in keyed.get("/v1/memory")["data"]
    assert keyed.http.get("/v1/memory", headers=other).json()["data"] == []
    assert keyed.http.post("/v1/memory/own/search", json={"query": FACTS[1]}, headers=other).json()["data"] == []
    assert len(keyed.http.post("/v1/memory/own/search", json={"query": FACTS[1]}).json()["data"]) == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "param"),
    [
        ("POST", "bad", {}, "messages"),
        ("POST", "bad", {"messages": [{"role": "narrator", "content": "x"}]}, "messages[0].role"),
        ("POST", "bad", {"messages": [user("x")] * 1025}, "messages"),
        ("POST", "bad", {"messages": [user("x")], "time": "2024-03-05"}, "time"),
        ("POST", "bad", {"messages": [user("x")], "time": 1709640000000}, "time"),
        ("POST", "bad", {"messages": [user("x")], "tme": 1}, "tme"),
        ("POST", "bad/search", {"query": " "}, "query"),
        ("POST", "bad/search", {"query": "x", "top_k": 33}, "top_k"),
        ("POST", "bad/search", {"query": "x", "since": 9, "until": 1}, "until"),
        ("PATCH", "bad", {"outcome": "x"}, "id"),
        ("PATCH", "bad?id=1", {}, "outcome"),
        ("PATCH", "bad?id=1", {"outcome": "x" * 20_000}, "outcome"),
    ],
)
def test_a_bad_body_is_refused_by_name_and_stores_nothing(keyed, method, path, body, param):
    assert refusal(keyed.http.request(method, f"/v1/memory/{path}", json=body))["param"] == param
    assert keyed.get("/v1/memory/bad")["total"] == 0
