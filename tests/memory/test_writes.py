"""What is stored, by the host and by a controller, and who can see it."""

from remembering import FACTS, QUESTION, called, episodes, outcomes, recalled, send, tell, told, user

from guests.probing import scripted


def test_a_history_is_stored_once_however_often_it_is_resent(tiny_server, namespace):
    counts = [tell(tiny_server, namespace, *FACTS[:length])["extra"]["remembered"] for length in [1, 3, 3, 4]]
    assert counts == [1, 2, 0, 1]
    assert outcomes(tiny_server, namespace) == FACTS


def test_only_statements_and_results_are_stored(tiny_server, namespace):
    messages = [
        {"role": "system", "content": "You look after the vaults."},
        user("Hello!"),
        {"role": "assistant", "content": "Vaults are on the ground floor."},
        user(f"{FACTS[2]} {QUESTION}"),
        *called("get_password", {"vault": "K7"}, {"password": 4821}),
    ]
    send(tiny_server, namespace, messages)
    assert [(row["decision"], row["outcome"], row["tags"]) for row in episodes(tiny_server, namespace)] == [
        ("", FACTS[2], ["user"]),
        ('get_password({"vault": "K7"})', '{"password": 4821}', ["tool"]),
    ]


def test_a_long_message_is_stored_and_recalled_in_chunks(tiny_server, namespace):
    lines = [f"Crate C{number} holds {number * 7} jars of plum jam from the north orchard." for number in range(10, 30)]
    tell(tiny_server, namespace, " ".join(lines))
    chunks = outcomes(tiny_server, namespace)
    assert len(chunks) > 2 and " ".join(chunks) == " ".join(lines)
    [text] = recalled(send(tiny_server, namespace, "How many jars does crate C21 hold?"))
    assert lines[11] in text


def test_nothing_is_stored_when_writing_is_off(tiny_server, namespace):
    send(tiny_server, namespace, FACTS[0], write=False)
    assert episodes(tiny_server, namespace) == []


def test_namespaces_are_isolated(tiny_server, namespace):
    tell(tiny_server, namespace, FACTS[0])
    tell(tiny_server, f"{namespace}-other", FACTS[2])
    assert recalled(send(tiny_server, namespace, QUESTION)) == FACTS[:1]
    assert recalled(send(tiny_server, f"{namespace}-other", QUESTION)) == []


def test_one_name_under_two_api_keys_is_two_namespaces(serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": ["first-key", "second-key"]}, api_key="first-key")
    tell(server, "notes", FACTS[0])
    [episode] = episodes(server, "notes")

    server.http.headers["Authorization"] = "Bearer second-key"
    assert recalled(send(server, "notes", QUESTION)) == [] and episodes(server, "notes") == []
    assert server.http.delete("/v1/memory/notes", params={"id": episode["id"]}).status_code == 404
    assert server.http.delete("/v1/memory/notes").json()["deleted"] == 0

    server.http.headers["Authorization"] = "Bearer first-key"
    assert recalled(send(server, "notes", QUESTION)) == FACTS[:1]


def test_a_forgotten_episode_is_not_recalled_and_a_resent_history_does_not_restore_it(tiny_server, namespace):
    tell(tiny_server, namespace, *FACTS)
    first = episodes(tiny_server, namespace)[0]["id"]
    assert tiny_server.http.delete(f"/v1/memory/{namespace}", params={"id": first}).json()["deleted"] == 1
    send(tiny_server, namespace, [*told(*FACTS), user("Anything else?")])
    assert outcomes(tiny_server, namespace) == FACTS[1:]
    assert FACTS[0] not in recalled(send(tiny_server, namespace, QUESTION, top_k=4))

    assert tiny_server.http.delete(f"/v1/memory/{namespace}").json()["deleted"] == 3
    assert episodes(tiny_server, namespace) == []


def test_a_controller_remembers_and_recalls_in_mid_generation(sliding_server, namespace):
    episode = {"goal": "open the vault", "decision": "asked the porter", "outcome": FACTS[0], "tags": ["vaults"]}
    send(sliding_server, namespace, "Ready?", extra=scripted(finish=[{"remember": episode}]))
    [stored] = episodes(sliding_server, namespace)
    assert {field: stored[field] for field in episode} == episode

    recalls = [[1, {"recall": QUESTION}], [4, {"recall": QUESTION}]]
    script = scripted(start=[{"say": "one two three four five six seven eight"}], steps=recalls)
    reply = send(sliding_server, namespace, "Why do glaciers move?", max_tokens=8, extra=script)
    assert recalled(reply, "id") == [stored["id"]]
    entries = [step["recalled_entries"] for step in reply["extra"]["trace"]["steps"]]
    assert entries[0] == 0 < entries[3] == entries[-1], "an episode is recalled once in a turn"


def test_a_policy_that_refuses_its_options_fails_only_its_request(tiny_server, namespace):
    extra = {"memory": {"namespace": namespace}, "memory_policy": {"name": "default", "options": {"no_such": 1}}}
    response = tiny_server.post("/v1/chat/completions", messages=[user(FACTS[0])], max_tokens=1, extra=extra)
    assert response.status_code == 400 and "no_such" in response.json()["error"]["message"]
    assert tell(tiny_server, namespace, FACTS[0])["extra"]["remembered"] == 1
