"""A controller in Python: it ends the reply after a number of sentences."""

import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import decode, request, types

# Each sequence has its own instance, and so its own copy of this.
sentences_left = 0


class Lifecycle(exports.Lifecycle):
    def start(self, options: str) -> None:
        global sentences_left
        sentences = json.loads(options).get("sentences", 1)
        if not isinstance(sentences, int) or sentences < 1:
            raise Err(f"sentences: expected a whole number above 0, found {sentences!r}")
        sentences_left = sentences


class Control(exports.Control):
    def step(self, now: types.Tick) -> None:
        global sentences_left
        if request.spell([now.token]).rstrip().endswith((b".", b"!", b"?")):
            sentences_left -= 1
        if sentences_left == 0:
            decode.halt("enough sentences")

    def finish(self, reason: str) -> None:
        pass
