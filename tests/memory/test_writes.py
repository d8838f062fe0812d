"""What is stored, by the host and by a controller, and who can see it."""

from remembering import (
    FACTS,
    QUESTION,
    assistant,
    called,
    episodes,
    outcomes,
    recalled,
    say_back,
    send,
    tell,
    told,
    user,
)

from guests.probing import PRINTABLE, scripted
from support.server import eventually, read_events

CHAT = "/v1/chat/completions"


def log(server, namespace: str) -> list[tuple]:
    return [(row["role"], row["outcome"]) for row in episodes(server, namespace)]


def test_each_request_stores_its_new_turn_and_a_retry_nothing(scripted_server, namespace):
    history = told(*FACTS)
    replies = [say_back(scripted_server, namespace, history[:length], "Noted.") for length in [1, 3, 3, 5]]
    assert [reply["extra"]["remembered"] for reply in replies] == [2, 2, 0, 2]
    assert log(scripted_server, namespace) == [(message["role"], message["content"]) for message in history[:6]]


def test_results_are_stored_with_their_calls_and_instructions_never(scripted_server, namespace):
    messages = [
        user("Hello!"),
        *called("get_password", {"vault": "K7"}, {"password": 4821}),
        {"role": "developer", "content": "You look after the vaults."},
        user(f"{FACTS[2]} {QUESTION}") | {"name": "Ada"},
    ]
    say_back(scripted_server, namespace, messages, "4821.")
    assert [
        (row["name"], row["decision"], row["outcome"], row["tags"]) for row in episodes(scripted_server, namespace)
    ] == [
        (None, 'get_password({"vault": "K7"})', '{"password": 4821}', ["tool"]),
        ("Ada", "", f"{FACTS[2]} {QUESTION}", ["user"]),
        (None, "", "4821.", ["assistant"]),
    ]


def test_a_raw_prompt_stores_only_its_last_turn(scripted_server, namespace):
    turns = [("system", "Be brief."), ("user", FACTS[0]), ("assistant", "Noted."), ("user", FACTS[2])]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    scripted_server.complete(prompt, max_tokens=1, extra={"memory": {"namespace": namespace}})
    assert outcomes(scripted_server, namespace) == [FACTS[2]]


def test_only_the_first_of_several_replies_is_stored(scripted_server, namespace):
    extra = {"memory": {"namespace": namespace}} | scripted(start=[PRINTABLE])
    reply = scripted_server.chat(FACTS[0], n=3, temperature=1, max_tokens=12, extra=extra)
    texts = [choice["message"]["content"].strip() for choice in reply["choices"]]
    assert len(set(texts)) == 3 and log(scripted_server, namespace) == [("user", FACTS[0]), ("assistant", texts[0])]


def test_the_models_reasoning_is_not_stored(serve, tiny_gpt_oss, probe):
    server = serve(tiny_gpt_oss, guests=[probe])
    markup = (
        "<|channel|>analysis<|message|>Secret plan.<|end|><|start|>assistant<|channel|>final<|message|>Done.<|return|>"
    )
    tokens = server.complete(markup, max_tokens=0, return_token_ids=True)["choices"][0]["prompt_token_ids"]
    reply = send(server, "notes", FACTS[0], max_tokens=99, extra=scripted(start=[{"force": tokens}]))
    assert "Secret plan." in reply["choices"][0]["message"].values()
    assert log(server, "notes") == [("user", FACTS[0]), ("assistant", "Done.")]


def test_the_turn_and_the_reply_so_far_are_stored_when_the_client_leaves(scripted_server, namespace):
    extra = {"memory": {"namespace": namespace}} | scripted(start=[PRINTABLE])
    with scripted_server.open_stream(CHAT, messages=[user(FACTS[0])], max_tokens=8000, extra=extra) as response:
        deltas = (event["choices"][0]["delta"].get("content") or "" for event in read_events(response))
        first = next(text for text in deltas if text.strip()).strip()
    stored = eventually(lambda: log(scripted_server, namespace), "the turn to be stored")
    assert stored[0] == ("user", FACTS[0]) and stored[1][1].startswith(first)


def test_a_request_that_fails_stores_nothing(scripted_server, namespace):
    extra = {"memory": {"namespace": namespace}} | scripted(steps=[[1, {"force": [99_999]}]], start=[PRINTABLE])
    assert scripted_server.post(CHAT, messages=[user(FACTS[0])], max_tokens=4, extra=extra).status_code == 422
    send(scripted_server, namespace, [user(FACTS[1]), assistant("Noted."), user(FACTS[2])])
    assert outcomes(scripted_server, namespace) == [FACTS[2]]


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
    assert recalled(send(server, "notes", QUESTION, write=False)) == [] and episodes(server, "notes") == []
    assert server.http.delete("/v1/memory/notes", params={"id": episode["id"]}).status_code == 404
    assert server.http.delete("/v1/memory/notes").json()["deleted"] == 0

    server.http.headers["Authorization"] = "Bearer first-key"
    assert recalled(send(server, "notes", QUESTION, write=False)) == FACTS[:1]


def test_a_forgotten_episode_is_not_recalled_and_a_resent_history_does_not_restore_it(tiny_server, namespace):
    tell(tiny_server, namespace, *FACTS)
    first = episodes(tiny_server, namespace)[0]["id"]
    assert tiny_server.http.delete(f"/v1/memory/{namespace}", params={"id": first}).json()["deleted"] == 1
    send(tiny_server, namespace, [*told(*FACTS), user("Anything else?")])
    assert outcomes(tiny_server, namespace) == [*FACTS[1:], "Anything else?"]
    assert FACTS[0] not in recalled(send(tiny_server, namespace, QUESTION, top_k=4))

    assert tiny_server.http.delete(f"/v1/memory/{namespace}").json()["deleted"] >= 5
    assert episodes(tiny_server, namespace) == []


def test_a_controller_remembers_and_recalls_in_mid_generation(sliding_server, namespace):
    episode = {"goal": "open the vault", "decision": "asked the porter", "outcome": FACTS[0], "tags": ["vaults"]}
    send(sliding_server, namespace, "Ready?", extra=scripted(finish=[{"remember": episode}]))
    [stored] = [row for row in episodes(sliding_server, namespace) if row["role"] is None]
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
    assert send(tiny_server, namespace, FACTS[0])["extra"]["remembered"] >= 1
