"""A controller that speaks for a gpt-oss with random weights: it makes a task's calls, and then quotes their results.

Its options map the text of each task to its calls, as `[name, arguments]` pairs. A custom tool's are text.
"""

import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import decode, request, types

QUOTED_CHARACTERS = 500


def force(*parts: str) -> None:
    """Forces markup and text by turns, starting with markup."""
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if index % 2:
            tokens += request.encode(part)
        elif (token := request.special(part)) is not None:
            tokens.append(token)
        else:
            raise Err(f"the model has no {part}")
    decode.force(tokens)


class Lifecycle(exports.Lifecycle):
    def start(self, options: str) -> None:
        messages = [(message.role(), message.text()) for message in request.messages()]
        asked = "\n".join(text for role, text in messages if role == "user")
        results = [text[:QUOTED_CHARACTERS] for role, text in messages if role == "tool"]
        calls = next((calls for task, calls in json.loads(options).items() if task in asked), None)
        if calls is None:
            raise Err("the conversation has none of the tasks")

        if len(results) >= len(calls):
            force("<|channel|>", "final", "<|message|>", "\n".join(results), "<|return|>")
            return
        name, arguments = calls[len(results)]
        body = arguments if isinstance(arguments, str) else json.dumps(arguments)
        # Clients send reasoning back, so the next turn tests that too.
        force(
            *("<|channel|>", "analysis", "<|message|>", "This needs a tool.", "<|end|>", "", "<|start|>", "assistant"),
            *("<|channel|>", f"commentary to=functions.{name}", "<|message|>", body, "<|call|>"),
        )


class Control(exports.Control):
    def step(self, now: types.Tick) -> None:
        pass

    def finish(self, reason: str) -> None:
        pass
