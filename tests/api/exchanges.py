"""Messages, tools and readings of replies that the API tests share."""

import json

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
DATE = "2026-01-02"


def function(name: str, description: str | None = None, **properties) -> dict:
    """A tool whose properties are all required."""
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def bounded(name: str, **choices: list) -> dict:
    """A strict tool whose arguments come from short lists, so that even random weights finish a call."""
    tool = function(name, **{key: {"type": "string", "enum": values} for key, values in choices.items()})
    tool["function"]["parameters"]["additionalProperties"] = False
    tool["function"]["strict"] = True
    return tool


def flat(tool: dict) -> dict:
    """The same tool, as /v1/responses takes it."""
    return {"type": "function", **tool["function"]}


TOOL = function("tide", "Tide height.", port={"type": "string"})
OBAN_TOOL = bounded("tide", port=["Oban"])
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Oban"}'}}


def said(role: str, content, **fields) -> dict:
    return {"role": role, "content": content, **fields}


def user(content) -> dict:
    return said("user", content)


def tool_exchange(result="2.1 m", **assistant) -> list[dict]:
    call = {"role": "assistant", "tool_calls": [CALL], **assistant}
    return [user("Tide at Oban?"), call, said("tool", result, tool_call_id="c1")]


def greeting(route: str, tokens: int = 4) -> dict:
    """The fields of a short request to any route."""
    if route == RESPONSES:
        return {"input": "Hello.", "max_output_tokens": tokens}
    return ({"messages": [user("Hello.")]} if route == CHAT else {"prompt": "Hello."}) | {"max_tokens": tokens}


def prompt_ids(server, messages, **fields) -> list[int]:
    return server.chat(messages, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]


def content(reply: dict) -> str | None:
    return reply["choices"][0]["message"]["content"]


def calls(message: dict) -> list[tuple[str, dict]]:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return [(called["name"], json.loads(called["arguments"])) for called in functions]


def choices(events: list, index: int = 0) -> list[dict]:
    """One choice's part of each chunk of a finished stream."""
    assert events[-1] == "[DONE]"
    return [choice for chunk in events[:-1] for choice in chunk["choices"] if choice["index"] == index]


def joined(events: list, field: str = "content", index: int = 0) -> str:
    return "".join(choice.get("delta", choice).get(field) or "" for choice in choices(events, index))


def finish_reasons(events: list, index: int = 0) -> list[str]:
    return [choice["finish_reason"] for choice in choices(events, index) if choice["finish_reason"] is not None]


def refusal(response, status: int = 400) -> dict:
    """The error of a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"].startswith("application/json")
    error = response.json()["error"]
    assert set(error) >= {"message", "type", "param", "code"} and error["message"]
    return error
