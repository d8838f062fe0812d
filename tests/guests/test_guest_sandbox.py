"""A guest that misbehaves ends its own request, and no other."""

import pytest
from probing import PROMPT, run_script, scripted, stream_around, text_of

FAULTS = [
    ("spin", "step_fuel"),
    ("hoard", "memory_mib"),
    ("chatter", "step_host_calls"),
    ("panic", "as scripted"),
    ("nan", "NaN"),
    ({"force": [1024]}, "below 1024"),
    ({"bias": [[99999, 1]]}, "below 1024"),
    ({"allow": [0]}, "forbids every token"),
    ({"temperature": -1}, "temperature"),
    ({"residual": 2}, "hooked layers"),
    ({"steer": [1, [1.0]]}, "expected 64 values"),
    ({"probe": 2}, "probe: expected one of the hooked layers"),
    ({"offer": [1.0]}, "offer: expected 128 values"),
    ({"offer": [1e30] * 128}, "offer: expected finite values"),
    ({"gain": [2, 1]}, "gain: expected one of the hooked layers"),
    ({"gain": [1, -1]}, "gain: expected 0 to"),
    ({"broadcast": "long " * 14_000}, "step_host_mib"),
    ({"remember": {"outcome": "long " * 4000}}, "remember: expected at most 16384 bytes"),
    ({"withhold": 1}, "only be called in `start`"),
]


def failure(server, status=422, **script) -> str:
    response = server.post("/v1/completions", prompt=PROMPT, max_tokens=4, extra=scripted(**script))
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(("action", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_names_its_guest_and_spares_a_concurrent_stream(probe_server, action, cause):
    def misbehave():
        message = failure(probe_server, steps=[[0, action]])
        assert "`probe`" in message and cause in message

    bystander = scripted(start=[{"allow": [1]}])
    events = stream_around(probe_server, misbehave, prompt=PROMPT, max_tokens=300, extra=bystander)
    assert text_of(events) == run_script(probe_server, 1, start=[{"allow": [1]}])["choices"][0]["text"] * 300


@pytest.mark.parametrize(
    ("name", "argument", "cause"),
    [("offer", [0.5] * 128, "at most 8 offers"), ("recall", "a", "at most 8 calls"), ("remember", {}, "step_host_mib")],
    ids=["offer", "recall", "remember"],
)
def test_a_costly_import_cannot_be_repeated_at_will_in_one_step(probe_server, name, argument, cause):
    assert cause in failure(probe_server, steps=[[0, {name: argument}]] * 20)


def test_a_fault_in_mid_stream_is_an_error_event(probe_server):
    extra = scripted(start=[{"allow": [1]}], steps=[[5, "panic"]])
    events = probe_server.stream("/v1/completions", prompt=PROMPT, max_tokens=20, extra=extra)
    errors = [event["error"] for event in events if event != "[DONE]" and "error" in event]
    assert len(errors) == 1 and "`probe`" in errors[0]["message"]


def test_start_and_finish_have_budgets_too(serve, tiny_llama, probe):
    server = serve(tiny_llama, {"guests.limits.start_fuel": 10_000_000}, guests=[probe])
    assert "start_fuel" in failure(server, start=["spin"])
    assert "step_fuel" in failure(server, finish=["spin"])


def test_a_refusal_to_start_is_the_requests_fault(probe_server):
    assert "not today" in failure(probe_server, 400, refuse="not today")
    assert "no_such_option" in failure(probe_server, 400, no_such_option=1)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"controller": "prob"}, "probe"),
        ({"gate": "probe"}, "no gate named `probe`"),
        ({"controller": "../guests/probe"}, "expected a guest's name"),
    ],
)
def test_a_name_that_finds_no_guest_is_refused(probe_server, extra, expected):
    response = probe_server.post("/v1/completions", prompt=PROMPT, extra=extra)
    assert response.status_code == 400
    assert expected in response.json()["error"]["message"]
