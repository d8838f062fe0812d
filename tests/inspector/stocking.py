"""Namespaces that a test fills and reads through the API."""

from uuid import uuid4

FACT = "I keep my boat in Oban."
QUESTION = "Where does Ana keep her boat?"


def said(content: str, role: str = "user", name: str | None = None) -> dict:
    return {"role": role, "name": name, "content": content}


def told(server, *messages: dict, namespace: str | None = None, time: str = "2024-03-05T12:00:30Z") -> str:
    """A namespace, new unless it is named, that has an episode for each message."""
    namespace = namespace or uuid4().hex
    response = server.http.post(f"/v1/memory/{namespace}", json={"messages": messages, "time": time})
    assert response.json() == {"remembered": len(messages)}
    return namespace


def answered(server) -> str:
    """A namespace with Ana's fact and a reply to it."""
    return told(server, said(FACT, name="Ana"), said("That is a fine harbour.", "assistant"))


def stocked(server, episodes: int, namespace: str | None = None) -> str:
    """A namespace with that many episodes, whose rows are all of one height."""
    lockers = [said(f"Locker L{number} holds {uuid4().hex[:8]}.") for number in range(episodes)]
    return told(server, *lockers, namespace=namespace)


def listed(server, namespace: str) -> list[dict]:
    return server.get(f"/v1/memory/{namespace}")["data"]


def total(server, namespace: str) -> int:
    return server.get(f"/v1/memory/{namespace}")["total"]
