"""Writes episodes, keeps its own account of them, and holds the store to it."""

import threading
from collections import Counter
from dataclasses import dataclass
from random import Random

from .client import Client, Json
from .streams import CHAT
from .tally import Invariant, Violation

NAMESPACES = ("soak-a", "soak-b", "soak-c")


@dataclass(frozen=True)
class Fact:
    """A statement that the default policy stores. No other is about its vault."""

    namespace: str
    vault: str
    code: int

    @classmethod
    def draw(cls, random: Random) -> "Fact":
        return cls(random.choice(NAMESPACES), f"K{random.getrandbits(48)}", random.randrange(1000, 10_000))

    @property
    def text(self) -> str:
        return f"The access code for vault {self.vault} is {self.code}."

    def request(self, text: str, **memory: bool) -> Json:
        extra = {"memory": {"namespace": self.namespace} | memory}
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "extra": extra}


class Ledger:
    """Shared by all threads. A fact that was sent and not acknowledged may be stored or not."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sent: set[tuple[str, str]] = set()
        self._acknowledged: list[Fact] = []

    def acknowledged(self) -> list[Fact]:
        with self._lock:
            return list(self._acknowledged)

    def write(self, client: Client, fact: Fact, *, streamed: bool = False) -> None:
        """The acknowledgement is the body, or a stream's `finish_reason`."""
        with self._lock:
            self._sent.add((fact.namespace, fact.text))
        body = fact.request(fact.text, recall=False)
        extra: Json = {}
        if streamed:
            with client.stream(CHAT, body) as events:
                for event in events:
                    if any(choice["finish_reason"] for choice in event["choices"]):
                        self._acknowledge(fact)
                    extra = event.get("extra") or extra
        else:
            extra = client.post(CHAT, body)["extra"]
            self._acknowledge(fact)
        # The reply is stored too, unless it is blank.
        if (stored := extra.get("remembered")) not in (1, 2):
            raise Violation(Invariant.NO_LOSS, f"the reply to {fact.text!r} succeeded, with `remembered`: {stored}")

    def audit(self, client: Client) -> None:
        """Looks for every acknowledged episode. Other threads may go on writing."""
        owed = self.acknowledged()
        stored = Counter((namespace, text) for namespace in NAMESPACES for text in _listed(client, namespace))
        if lost := [fact for fact in owed if (fact.namespace, fact.text) not in stored]:
            detail = f"{len(lost)} of {len(owed)} are missing, such as {lost[0].text!r} from {lost[0].namespace}"
            raise Violation(Invariant.NO_LOSS, detail)
        with self._lock:
            strays = [entry for entry, copies in stored.items() if copies > 1 or entry not in self._sent]
        if strays:
            raise Violation(Invariant.AS_DOCUMENTED, f"stored twice, or never sent to that namespace: {strays[0]}")

    def _acknowledge(self, fact: Fact) -> None:
        with self._lock:
            self._acknowledged.append(fact)


def recall(client: Client, fact: Fact) -> None:
    """An episode that is listed and cannot be found is lost too."""
    reply = client.post(CHAT, fact.request(f"What is the access code for vault {fact.vault}?", write=False))
    recalled = [entry["text"] for entry in reply["extra"]["recalled"]]
    if fact.text not in recalled:
        raise Violation(Invariant.NO_LOSS, f"asking for {fact.text!r} recalled {recalled}")


def _listed(client: Client, namespace: str) -> list[str]:
    texts: list[str] = []
    after = ""
    while True:
        page = client.get(f"/v1/memory/{namespace}?limit=100{after}")
        texts += [episode["outcome"] for episode in page["data"] if episode["role"] == "user"]
        if not page["has_more"]:
            return texts
        after = f"&after={page['data'][-1]['id']}"
