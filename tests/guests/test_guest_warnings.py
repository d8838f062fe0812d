"""Whatever the host's limits take from a guest, the client learns from `extra.warnings` and the guest from signals."""

from uuid import uuid4

import pytest
from probing import PRINTABLE, PROMPT, notes, run_script, scripted

from api.exchanges import CHAT, COMPLETIONS, RESPONSES, greeting, user

# The default of `retention.virt_kv_max_tokens_per_layer`. Each digit is a token.
MAX_ENTRIES = 1024
SIGNALS = [[3, {"signal": "dropped"}], [3, {"signal": "clipped"}]]


def warnings(reply) -> dict[str, str]:
    return {warning["code"]: warning["message"] for warning in reply["extra"].get("warnings", [])}


def steer(scale: float, layer: int = 1) -> dict:
    return {"steer": [layer, [scale, -scale] * 32]}


def run(server, *start, steps=()) -> dict:
    return run_script(server, 6, start=[PRINTABLE, *start], steps=[*steps, *SIGNALS])


def test_a_run_within_the_limits_has_no_warnings(probe_server):
    reply = run(probe_server, steer(0.001), {"broadcast": "7" * MAX_ENTRIES})
    assert "warnings" not in reply["extra"] and (notes(reply)["dropped"], notes(reply)["clipped"]) == (0, 0)
    assert "warnings" not in probe_server.chat("Hello.", max_tokens=8)["extra"]


def test_notes_past_what_a_trace_holds_are_counted(probe_server):
    steps = [[step, "slots"] for step in range(40) for _ in range(10)]
    reply = run_script(probe_server, 40, start=[PRINTABLE], steps=steps)
    # The guest also notes how the reply ended.
    missing = len(steps) + 1 - len(reply["extra"]["trace"]["notes"])
    assert missing > 0 and warnings(reply)["notes_dropped"].startswith(f"{missing} notes")


def test_a_broadcast_past_the_cap_says_how_much_was_not_read(probe_server):
    reply = run(probe_server, {"broadcast": "7" * (MAX_ENTRIES + 50)})
    assert list(warnings(reply)) == ["text_dropped"] and " 50 tokens" in warnings(reply)["text_dropped"]
    assert notes(reply)["dropped"] == 50


def test_a_broadcast_that_pushes_out_an_earlier_one_says_so(probe_server):
    most = {"broadcast": "7" * (MAX_ENTRIES - 100)}
    assert list(warnings(run(probe_server, most, steps=[[1, most]]))) == ["text_displaced"]
    assert warnings(run(probe_server, {"retain": 1}, most, steps=[[2, most]])) == {}


def test_a_clipped_direction_is_reported_for_its_own_layer(probe_server):
    reply = run(probe_server, steer(0.001, layer=1), steer(1000, layer=5))
    [warning] = reply["extra"]["warnings"]
    assert warning["code"] == "direction_clipped" and "layer 5" in warning["message"]
    assert "max_write_ratio" in warning["message"] and notes(reply)["clipped"] == 1


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_warning_needs_no_trace_and_ends_a_stream_too(probe_server, route):
    request = greeting(route) | {"extra": scripted(start=[PRINTABLE, steer(1000)]) | {"trace": False}}
    assert list(warnings(probe_server.post(route, **request).json())) == ["direction_clipped"]
    *_, last = (event for event in probe_server.stream(route, **request) if event != "[DONE]")
    assert list(warnings(last.get("response", last))) == ["direction_clipped"]


def test_with_several_choices_a_warning_names_its_own(probe_server):
    reply = probe_server.complete(PROMPT, max_tokens=2, n=2, extra=scripted(start=[PRINTABLE, steer(1000)]))
    assert sorted(warning["choice"] for warning in reply["extra"]["warnings"]) == [0, 1]


def test_passages_that_were_too_early_to_be_remembered_are_counted(serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss, {"model.context_length": 512})
    extra = {"overflow": "slide", "memory": {"namespace": uuid4().hex, "recall": False}}
    reply = server.chat([user(f"Room {number}.") for number in range(1030)], max_tokens=1, extra=extra)
    assert warnings(reply)["memory_skipped"].startswith("6 passages")
