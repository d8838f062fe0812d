"""Requests under the controllers of `probe-guest`, and what their replies hold."""

import json
from hashlib import sha256

from support.server import eventually, read_events

PROMPT = "Once upon a time"
# A mask of the first 64 tokens: printable characters, none of which ends a turn.
PRINTABLE = {"allow": [2**32 - 1] * 2}


def scripted(**options) -> dict:
    return {"controller": link(**options), "trace": True}


def link(**options) -> dict:
    """The scripted controller, as one link of a chain."""
    return {"name": "probe", "options": options}


def ban(*phrases: str) -> dict:
    return {"name": "phrase-ban", "options": {"phrases": phrases}}


def letter(character: str) -> int:
    """Its token in the tiny vocabulary."""
    return ord(character) - ord("!")


def only(characters: str) -> dict:
    """A `logit_bias` that leaves the model these characters."""
    return dict.fromkeys(map(letter, characters), 100)


def tripwire_asset(bias: float) -> str:
    """A probe for the tiny Llama that always fires if `bias` is above 0, and otherwise never."""
    return json.dumps({"version": 1, "kind": "probe", "layers": [{"layer": 1, "vector": [0] * 64, "bias": bias}]})


def run_script(server, max_tokens=8, prompt=PROMPT, **script) -> dict:
    return server.complete(prompt, max_tokens=max_tokens, extra=scripted(**script))


def notes(reply) -> dict:
    """The last value noted under each key."""
    return {note["key"]: note["value"] for note in reply["extra"]["trace"]["notes"]}


def kept(reply, field="token") -> list:
    """A field of each step that was not rewound."""
    return [step[field] for step in reply["extra"]["trace"]["steps"] if not step["rewound"]]


def text_of(events) -> str:
    return "".join(choice["text"] for event in events if event != "[DONE]" for choice in event["choices"])


def stamped(repeats=1, name="stamp") -> dict:
    """The fields of a request under `stamp`."""
    controller = {"name": name, "options": {"repeats": repeats}}
    return {"prompt": PROMPT, "max_tokens": 4000, "extra": {"controller": controller}}


def said(server) -> str | None:
    """What `stamp` says now; None if the request is refused."""
    response = server.post("/v1/completions", **stamped())
    return response.json()["choices"][0]["text"] if response.status_code == 200 else None


def listed(server, name="stamp") -> dict:
    """The row of /v1/guests for a file, or an empty one."""
    rows = server.get("/v1/guests")["data"]
    return next((row for row in rows if row["name"] == name and row["source"] == "file"), {})


def await_version(server, content: bytes):
    digest = sha256(content).hexdigest()
    eventually(lambda: listed(server).get("sha256") == digest, "the new version to be live")


def stream_around(server, action, **fields) -> list:
    """The events of a completion, with `action` run once the first has arrived."""
    with server.open_stream("/v1/completions", **fields) as response:
        assert response.status_code == 200, response.read()
        events = read_events(response)
        first = next(events)
        action()
        return [first, *events]
