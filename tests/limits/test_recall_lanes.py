"""One owner's slow recalls do not hold up another's."""

import os
from concurrent.futures import ThreadPoolExecutor

from straining import load

from api.exchanges import CHAT, user
from support.server import eventually

FACT, QUESTION = "The password for vault K7 is 4821.", "What is the password for vault K7?"
# More than there are threads to answer them.
SLOW_RECALLS = 8


def send(server, key: str, text: str, **memory) -> list[str]:
    body = {"messages": [user(text)], "max_tokens": 1, "extra": {"memory": {"namespace": "notes"} | memory}}
    response = server.http.post(CHAT, json=body, headers={"Authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    return [entry["text"] for entry in response.json()["extra"]["recalled"]]


def test_a_recall_is_answered_while_another_owners_wait_for_their_index(serve, tiny_llama):
    settings = {"server.api_keys": ["slow", "quick"], "memory.open_indexes": 1, "server.request_timeout_s": 30}
    server = serve(tiny_llama, settings, api_key="quick")
    send(server, "slow", FACT, recall=False)
    [index] = server.data_dir.glob("*.index/*.faiss")
    send(server, "quick", FACT, recall=False)
    # That took the first index out of RAM. As a pipe, it cannot be opened until it has a writer.
    index.unlink()
    os.mkfifo(index)
    with ThreadPoolExecutor(SLOW_RECALLS) as pool:
        slow = [pool.submit(send, server, "slow", QUESTION) for _ in range(SLOW_RECALLS)]
        try:
            eventually(lambda: sum(map(load(server).get, ["running", "queued"])) == SLOW_RECALLS, "the slow recalls")
            assert send(server, "quick", QUESTION) == [FACT]
            assert not any(recall.done() for recall in slow)
        finally:
            with open(index, "r+b", buffering=0):
                index.unlink()
    assert [recall.result() for recall in slow] == [[FACT]] * SLOW_RECALLS
