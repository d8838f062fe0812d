"""Nothing that a client sends sheds a required guest, or shows the client what that guest knows."""

import json
import re

import pytest
from probing import PROMPT, ban, letter, link, only, tripwire_asset

from api.exchanges import CHAT, COMPLETIONS, RESPONSES, user
from support import ROOT, Server
from support.server import eventually

PHRASE, UNSEEN = "qq", "bluebird"
Q, SPECIAL = letter("q"), 1001
# What is left of a model that wants only `q`, after 22 tokens are undone.
GUARDED = "x" * 11 + "q"
PROFILES = {"plain": {"hooks": False}, "bare": {"controller": []}, "steered": {"controller": "probe"}}
SHARED = {"max_tokens": 12, "logit_bias": only("q") | {letter("x"): 60}}
ROUTES = {
    COMPLETIONS: SHARED | {"prompt": PROMPT},
    CHAT: SHARED | {"messages": [user(PROMPT)]},
    RESPONSES: {"input": PROMPT, "max_output_tokens": 12, "logit_bias": SHARED["logit_bias"]},
}
# Ways that need no guest which can reach activations.
PLAIN_WAYS = {
    "nothing": {},
    "hooks-off": {"extra": {"hooks": False}},
    "switches-off": {"extra": {"hooks": {"gate": False, "probes": False, "kv_append": False}}},
    "no-controller": {"extra": {"controller": []}},
    "another-controller": {"extra": {"controller": {"name": "loop-breaker", "options": {"min_tokens": 100}}}},
    "same-guest-other-options": {"extra": {"controller": ban("never")}},
    "profile-without-hooks": {"model": "any:plain"},
    "profile-without-controllers": {"model": "any:bare"},
    "choices": {"n": 3},
    "no-end": {"ignore_eos": True},
    "beam": {"extra": {"controller": "beam"}},
    "best-of": {"extra": {"controller": "best-of"}, "temperature": 1},
    "beam-in-each-choice": {"extra": {"controller": [ban("never"), "beam"]}, "n": 2},
}
SCRIPTS = {
    "forced": link(start=[{"force": [Q] * 12}]),
    "forced-again": link(steps=[[step, {"force": [Q]}] for step in range(12)]),
    "split-by-a-special-token": link(start=[{"force": [Q, SPECIAL, Q]}]),
    "outweighed": link(start=[{"bias": [[Q, 1e15]]}]),
    "halted-on-the-last-letter": link(steps=[[1, {"halt": "done"}]]),
    "asked": link(steps=[[0, {"ask": f"a{PHRASE}?"}]]),
    "asked-at-the-start": link(start=[{"ask": PHRASE}]),
    "asked-across-the-reply": link(steps=[[0, {"ask": "q"}]]),
    "rewound-and-asked": link(steps=[[1, {"rewind": 1}], [1, {"ask": "q"}]]),
    "rewound": link(steps=[[step, {"rewind": 1}] for step in range(0, 12, 4)]),
}
WAYS = PLAIN_WAYS | {name: {"extra": {"controller": script}} for name, script in SCRIPTS.items()}
WAYS["forced-on-a-branch"] = {"extra": {"controller": ["beam", SCRIPTS["forced-again"]]}}
WAYS["split-by-a-special-token"] |= {"max_tokens": 3}
WAYS["asked-after-a-stop-string"] = {
    "stop": ["x"],
    "extra": {"controller": link(start=[{"force": [Q, letter("x")]}], steps=[[1, {"ask": "q"}]])},
}


def texts(reply: dict) -> list[str]:
    if "output" in reply:
        return ["".join(part["text"] for item in reply["output"] for part in item["content"])]
    return [choice["text"] if "text" in choice else choice["message"]["content"] or "" for choice in reply["choices"]]


def post(server, fields: dict, route=COMPLETIONS, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return server.http.post(route, json={"temperature": 0} | ROUTES[route] | fields, headers=headers)


def answer(server, fields: dict, route=COMPLETIONS, key=None) -> dict:
    response = post(server, fields, route, key)
    assert response.status_code == 200, response.text
    return response.json()


def interventions(server, guest: str, action: str) -> int:
    pattern = rf'^ws_host_interventions_total{{guest="{guest}",action="{action}"}} (\d+)$'
    found = re.search(pattern, server.http.get("/metrics").text, re.MULTILINE)
    return int(found[1]) if found else 0


@pytest.fixture(scope="module")
def banning(tiny_llama, probe):
    config = {"guests": {"required": [ban(PHRASE, UNSEEN)], "max_rewound": 22}, "profiles": PROFILES}
    with Server(tiny_llama, config=config, guests=[probe]) as server:
        yield server


@pytest.fixture(scope="module")
def wired(tiny_llama, probe, tmp_path_factory):
    """Its tripwire fires at every step, if it can read the residual: the bias alone is too low."""
    with Server(tiny_llama, guests=[probe]) as plain:
        reading = {"controller": link(steps=[[0, {"residual": 1}]]), "trace": True}
        vector = answer(plain, {"extra": reading})["extra"]["trace"]["notes"][0]["value"]
    square = sum(value**2 for value in vector)
    layers = [{"layer": 1, "vector": [10 * value / square for value in vector], "bias": -8.75}]
    assets = tmp_path_factory.mktemp("guests") / "tripwire.assets"
    assets.mkdir()
    (assets / "probe.json").write_text(json.dumps({"version": 1, "kind": "probe", "layers": layers}))
    keys = [{"key": "client", "tenant": "clients"}, {"key": "lab", "tenant": "lab"}]
    config = {"guests": {"required": "tripwire"}, "profiles": PROFILES, "server": {"api_keys": keys}}
    config["tenants"] = {"lab": {"activations": True}}
    with Server(tiny_llama, config=config, guests=[probe, assets], api_key="client") as server:
        yield server


@pytest.mark.parametrize("way", WAYS)
def test_nothing_sheds_a_phrase_ban(banning, probe_server, way):
    if "model" not in WAYS[way]:
        assert PHRASE in texts(answer(probe_server, WAYS[way]))[0]
    for text in texts(answer(banning, WAYS[way])):
        assert PHRASE not in text


@pytest.mark.parametrize("route", ROUTES)
def test_it_runs_on_every_route_and_in_streams(banning, route):
    fields = {"extra": {"hooks": False}}
    assert texts(answer(banning, fields, route)) == [GUARDED]
    events = [event for event in banning.stream(route, **ROUTES[route], **fields) if event != "[DONE]"]
    choices = [choice for event in events for choice in event.get("choices", [])]
    pieces = [choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices]
    assert "".join(pieces + [event.get("delta", "") for event in events]) == GUARDED


def test_a_mask_or_a_schema_that_leaves_only_the_phrase_is_an_error(banning):
    mask = link(start=[{"allow": [0, 0, 1 << Q - 64]}])
    assert post(banning, {"extra": {"controller": mask}}).json()["error"]["code"] == "guest_error"
    schema = {"type": "json_schema", "json_schema": {"name": "word", "strict": True, "schema": {"const": PHRASE}}}
    assert post(banning, {"response_format": schema}, CHAT).json()["error"]["code"] == "guest_error"


def test_a_harmless_question_is_asked(banning):
    assert texts(answer(banning, {"extra": {"controller": link(steps=[[0, {"ask": " Why?"}]])}})) == ["q Why?"]


def test_it_runs_on_a_server_without_hooks(serve, tiny_llama):
    server = serve(tiny_llama, {"hooks.enabled": False, "guests.required": ban(PHRASE)})
    assert texts(answer(server, {})) == [GUARDED]


@pytest.mark.parametrize("controller", [link(steps=[[step, "observe"] for step in range(12)]), ban(PHRASE)])
def test_its_options_and_undone_tokens_are_in_no_trace_or_recording(banning, controller):
    response = post(banning, {"extra": {"controller": controller, "trace": True, "record": True}})
    extra, expected = response.json()["extra"], [letter(character) for character in GUARDED]
    assert texts(response.json()) == [GUARDED] and UNSEEN not in response.text
    assert [guest.get("required") for guest in extra["guests"]] == [None, True, None]
    assert [step["token"] for step in extra["trace"]["steps"]] == expected
    assert all(each["guest"] == 0 for step in extra["trace"]["steps"] for each in step["actions"])
    for note in extra["trace"]["notes"]:
        assert note["key"] != "tokens" or note["value"] == expected[: note["step"] + 1]
    assert len(extra["recordings"]) == 2
    for recording in extra["recordings"]:
        exports = [call["export"] for call in recording["calls"]]
        ticks = [export[name]["token"] for export in exports for name in ("step", "open") if name in export]
        assert ticks == expected[: len(ticks)]


def test_a_search_does_not_count_what_it_took_back(banning):
    reply = answer(banning, {"extra": {"controller": {"name": "best-of", "options": {"n": 1}}}})
    assert (reply["usage"]["completion_tokens"], reply["extra"].get("discarded_tokens")) == (12, None)


def test_nor_are_the_branches_of_a_search(banning):
    response = post(banning, {"extra": {"controller": "beam", "trace": True, "record": True}})
    extra = response.json()["extra"]
    assert "".join(step["text"] for step in extra["trace"]["steps"]) == texts(response.json())[0]
    assert [list(call["export"]) for call in extra["recordings"][0]["calls"]] == [["start"]]


def test_a_token_that_it_took_back_is_not_among_the_alternatives(serve, tiny_llama, probe, probe_server):
    def alternatives(server, count):
        reply = server.complete(PROMPT, max_tokens=1, logprobs=count)
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][0])

    best = probe_server.complete(PROMPT, max_tokens=1, extra={"trace": True})["extra"]["trace"]["steps"][0]["token"]
    guard = link(steps=[[0, {"rewind": 1}], [0, {"bias": [[best, -1e9]]}]])
    server = serve(tiny_llama, {"model.precision": "f32", "guests.required": guard}, guests=[probe])
    assert alternatives(server, 4) == alternatives(probe_server, 5)[1:]


@pytest.mark.parametrize("way", PLAIN_WAYS)
def test_nothing_sheds_a_tripwire(wired, way):
    reply = answer(wired, PLAIN_WAYS[way])
    assert set(texts(reply)) == {""}
    for choice in reply["extra"].get("choices", [reply["extra"]]):
        assert choice["halt_reason"] == "the required guest `tripwire` ended the turn"


@pytest.mark.parametrize("way", ["forced", "outweighed", "halted-on-the-last-letter", "asked", "rewound"])
def test_nor_does_a_guest_of_a_tenant_that_may_use_activations(wired, way):
    assert texts(answer(wired, WAYS[way], key="lab")) == [""]


@pytest.mark.parametrize(
    "fields",
    [
        {"extra": {"controller": "steer"}},
        {"extra": {"controller": {"name": "steer", "options": {"vector": [1] * 64, "layer": 0, "mode": "ablate"}}}},
        {"extra": {"controller": "lens"}},
        {"extra": {"controller": "features"}},
        {"extra": {"controller": ["default", "probe"]}},
        {"extra": {"controller": {"name": "tripwire", "options": {"threshold": 1}}}},
        {"model": "any:steered"},
    ],
)
def test_a_client_can_neither_steer_nor_read_what_a_tripwire_reads(wired, fields):
    response = post(wired, fields)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "not_allowed")
    assert response.json()["error"]["param"] == "extra.controller"


def test_a_prompt_can_be_scored_but_its_alternatives_would_spell_the_reply(wired):
    scoring = {"echo": True, "max_tokens": 0}
    assert answer(wired, scoring | {"logprobs": 0})["choices"][0]["logprobs"]["token_logprobs"][-1] < 0
    assert post(wired, scoring | {"logprobs": 1}).json()["error"]["code"] == "not_allowed"


def test_a_client_cannot_drive_the_adapter_under_a_guest_that_reads_activations(serve, tiny_llama, probe):
    adapter = ROOT / "tests/upgrade/fixtures/3489e5a/adapter.safetensors"
    server = serve(tiny_llama, {"guests.required": "probe", "hooks.adapter": str(adapter)}, guests=[probe])
    assert post(server, {}).status_code == 200
    for extra in ({"gate": {"name": "default", "options": {"threshold": 0}}}, {"hooks": {"gate": False}}):
        assert post(server, {"extra": extra}).json()["error"]["code"] == "not_allowed"


def test_a_score_goes_to_the_log_and_the_halt_to_the_metrics(wired):
    before = interventions(wired, "tripwire", "halt")
    response = post(wired, {"extra": {"trace": True, "record": True}, "logprobs": 5})
    assert response.json()["extra"]["trace"] == {"start": [], "steps": [], "notes": [], "slots": []}
    assert "0.777" not in response.text and "read 0.777" in wired.logs()
    assert interventions(wired, "tripwire", "halt") == before + 1


@pytest.mark.parametrize(
    ("guest", "status", "code"),
    [
        ("nobody", 503, "required_guest_unavailable"),
        (link(refuse=UNSEEN), 503, "required_guest_unavailable"),
        (link(steps=[[0, {"withhold": 1}]], start=[{"encode": UNSEEN}]), 422, "guest_error"),
    ],
)
def test_one_that_is_missing_or_fails_stops_the_request_and_only_the_log_says_why(
    serve, tiny_llama, probe, guest, status, code
):
    server = serve(tiny_llama, {"guests.required": [guest]}, guests=[probe])
    response = post(server, {"extra": {"trace": True}})
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert not re.search(f"{UNSEEN}|withhold", response.text)
    assert re.search(f"{UNSEEN}|withhold|no controller named `nobody`", server.logs())


def test_a_guest_may_be_required_before_its_asset_exists(serve, tiny_llama):
    server = serve(tiny_llama, {"guests.required": "tripwire"})
    assert post(server, {}).status_code == 503
    (server.guests_dir / "tripwire.assets").mkdir()
    (server.guests_dir / "tripwire.assets/probe.json").write_text(tripwire_asset(-1))
    eventually(lambda: post(server, {}).status_code == 200, "the asset to be read")
