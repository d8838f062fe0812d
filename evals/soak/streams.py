"""Streams whose every token follows from their own request, so that another's token shows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from random import Random

from .client import Client, Json
from .tally import Invariant, Violation

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
# Ordinary tokens in any vocabulary.
TOKENS = range(300, 900)
# So many that only a cancellation ends the request.
ENDLESS = 10_000_000


@dataclass(frozen=True)
class Stream:
    """A request, and what each of its choices must say. A completion's tokens are written as `<ID>`."""

    path: str
    body: Json
    unit: str
    repeats: int = 1
    choices: int = 1

    def check(self, events: Iterable[Json], *, whole: bool = True) -> Json:
        """Compares each event as it arrives, and gives the reply's `extra`."""
        said, ids = [""] * self.choices, set[str]()
        extra: Json = {}
        for event in events:
            envelope = event.get("response", event)
            extra = envelope.get("extra") or extra
            ids |= {envelope["id"]} if "id" in envelope else set()
            if len(ids) > 1:
                raise self._mix_up(f"has events of the replies {sorted(ids)}")
            for index, piece in self._pieces(event):
                if index >= self.choices:
                    raise self._mix_up(f"has a choice {index}")
                said[index] += piece
                # A schema allows white space around its value.
                text = said[index].strip()
                if not (self.unit * min(self.repeats, len(text))).startswith(text):
                    raise self._mix_up(f"said {text!r}")
        if whole and any(text.strip() != self.unit * self.repeats for text in said):
            raise self._mix_up(f"ended after {said}")
        return extra

    def _pieces(self, event: Json) -> list[tuple[int, str]]:
        if self.path == RESPONSES:
            return [(0, event["delta"])] if event["type"] == "response.output_text.delta" else []
        if self.path == CHAT:
            return [(choice["index"], choice["delta"].get("content") or "") for choice in event["choices"]]
        return [(choice["index"], f"<{id}>") for choice in event["choices"] for id in choice.get("token_ids") or ()]

    def _mix_up(self, what: str) -> Violation:
        return Violation(Invariant.NO_MIX_UP, f"a stream of {self.path} that must say {self.unit!r} {what}")


def _prompt(random: Random) -> str:
    """Half are shared, to use the prefix cache. The rest fill it, and push others out."""
    topic = random.randrange(4) if random.random() < 0.5 else random.getrandbits(64)
    return f"Report {topic}: " + "the tide is turning, " * random.randint(1, 12)


def _constant(random: Random) -> tuple[str, Json]:
    """A JSON text, and a format that allows nothing else."""
    value = random.randbytes(random.randint(6, 24)).hex()
    return json.dumps(value), {"name": "mark", "strict": True, "schema": {"type": "string", "const": value}}


def chat(random: Random, controller: Json) -> Stream:
    text, schema = _constant(random)
    choices = random.choice([1, 1, 2])
    body = {"messages": [{"role": "user", "content": _prompt(random)}], "n": choices, "seed": random.getrandbits(32)}
    body |= {"response_format": {"type": "json_schema", "json_schema": schema}, "extra": {"controller": controller}}
    return Stream(CHAT, body, text, choices=choices)


def response(random: Random, controller: Json) -> Stream:
    text, schema = _constant(random)
    body = {"input": _prompt(random), "text": {"format": {"type": "json_schema"} | schema}}
    return Stream(RESPONSES, body | {"seed": random.getrandbits(32), "extra": {"controller": controller}}, text)


def completion(random: Random, controller: Json, length: int | None = None) -> Stream:
    token, length = random.choice(TOKENS), length or random.randint(8, 48)
    body = {"prompt": _prompt(random), "max_tokens": length, "temperature": 0, "logit_bias": {str(token): 100}}
    body |= {"ignore_eos": True, "return_token_ids": True, "extra": {"controller": controller}}
    return Stream(COMPLETIONS, body, f"<{token}>", length)


def read(client: Client, stream: Stream) -> Json:
    """Reads and checks a whole stream, and gives the reply's `extra`."""
    with client.stream(stream.path, stream.body) as events:
        return stream.check(events)


def disconnect(client: Client, random: Random, controller: Json) -> None:
    """Leaves an endless stream after a few events, or none."""
    stream, wanted = completion(random, controller, ENDLESS), random.randrange(12)
    with client.stream(stream.path, stream.body) as events:
        stream.check(islice(events, wanted), whole=False)


def await_idle(client: Client) -> None:
    """With no client left, a sequence that still runs was never cancelled."""

    def is_idle() -> bool:
        engine = client.get("/health")["engine"]
        return not engine["running"] and not engine["queued"]

    client.wait_for("abandoned requests to be cancelled", is_idle)
