"""Requests that use memory, and what their replies hold."""

import json

from guests.probing import scripted

FACTS = [
    "The password for vault K7 is 4821.",
    "The password for vault M2 is 9306.",
    "My parrot is called Waffles.",
    "The budget review is on Friday.",
]
# A small model's answer can turn on the date in front of what it recalls, so that is fixed.
TIME = "2024-03-05T12:00:00Z"
QUESTION, ANSWER = "What is the password for vault K7?", "4821"


def user(text: str) -> dict:
    return {"role": "user", "content": text}


def assistant(text: str) -> dict:
    return {"role": "assistant", "content": text}


def told(*texts: str) -> list[dict]:
    """Each text as a user's turn, acknowledged."""
    return [message for text in texts for message in (user(text), assistant("Noted."))]


def called(name: str, arguments: dict, result) -> list[dict]:
    """A call and its result."""
    call = {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)},
    ]


def send(server, namespace: str, messages, *, max_tokens=1, extra=None, **memory) -> dict:
    """A chat reply in a namespace. Other keywords go into `extra.memory`."""
    extra = {"memory": {"namespace": namespace, "time": TIME} | memory} | (extra or {})
    return server.chat(messages, max_tokens=max_tokens, extra=extra)


def say_back(server, namespace: str, messages, reply: str, **memory) -> dict:
    """A request to which the scripted controller makes the model give `reply`."""
    script = scripted(start=[{"say": f"{reply}\n\n"}])
    extra = {"memory": {"namespace": namespace, "time": TIME} | memory} | script
    return server.chat(messages, max_tokens=200, stop="\n\n", extra=extra)


def add(server, namespace: str, messages: list[dict], **fields) -> int:
    response = server.http.post(f"/v1/memory/{namespace}", json={"messages": messages, "time": TIME} | fields)
    assert response.status_code == 200, response.text
    return response.json()["remembered"]


def tell(server, namespace: str, *texts: str, **fields) -> int:
    """Stores each text as a user's statement, with no reply."""
    return add(server, namespace, [user(text) for text in texts], **fields)


def search(server, namespace: str, query: str, field="text", **fields) -> list:
    response = server.http.post(f"/v1/memory/{namespace}/search", json={"query": query} | fields)
    assert response.status_code == 200, response.text
    return [hit[field] if field else hit for hit in response.json()["data"]]


def ask(server, namespace: str, messages=QUESTION, **options) -> dict:
    """A reply that is long enough to hold an answer."""
    return send(server, namespace, messages, max_tokens=24, **options)


def content(reply) -> str:
    return reply["choices"][0]["message"]["content"]


def recalled(reply, field="text") -> list:
    return [entry[field] for entry in reply["extra"]["recalled"]]


def episodes(server, namespace: str) -> list[dict]:
    """Oldest first."""
    return server.get(f"/v1/memory/{namespace}?limit=100")["data"][::-1]


def outcomes(server, namespace: str) -> list[str]:
    """Without the model's replies."""
    return [episode["outcome"] for episode in episodes(server, namespace) if episode["role"] != "assistant"]
