"""Several controllers on one request: how their settings merge, and what each of them sees."""

import json

import pytest
from probing import PRINTABLE, PROMPT, ban, kept, letter, link, only, text_of

from api.exchanges import COMPLETIONS
from support import run

RANDOM = {"temperature": 1, "seed": 1, "max_tokens": 60, "logit_bias": only("abc")}


def chained(server, *links, record=False, **fields) -> dict:
    extra = {"controller": links, "trace": True, "record": record}
    return server.complete(PROMPT, **({"max_tokens": 6, "extra": extra} | fields))


def text(reply) -> str:
    return reply["choices"][0]["text"]


def refusal(server, *links) -> dict:
    response = server.post(COMPLETIONS, prompt=PROMPT, max_tokens=6, extra={"controller": links})
    assert response.is_client_error, response.text
    return response.json()["error"]


def allow(characters: str) -> dict:
    mask = sum(1 << letter(character) for character in characters)
    return {"allow": [mask >> 32 * word & 2**32 - 1 for word in range(3)]}


def noted(reply, guest: int) -> list:
    return [(note["step"], note["key"]) for note in reply["extra"]["trace"]["notes"] if note["guest"] == guest]


def test_a_list_of_one_is_that_guest_and_an_empty_list_is_none(probe_server):
    alone = probe_server.complete(PROMPT, extra={"controller": ban("ab")}, **RANDOM)
    assert text(chained(probe_server, ban("ab"), **RANDOM)) == text(alone)
    assert [guest["kind"] for guest in chained(probe_server)["extra"]["guests"]] == ["gate"]


def test_a_bad_list_is_refused_by_name(probe_server):
    assert "at most 8" in refusal(probe_server, *["default"] * 9)["message"]
    assert refusal(probe_server, "default", None)["param"] == "extra.controller[1]"
    assert refusal(probe_server, "default", "nobody")["code"] == "guest_not_found"


def test_masks_intersect_and_an_empty_one_names_its_guests(probe_server):
    assert text(chained(probe_server, link(start=[allow("ab")]), link(start=[allow("bc")]))) == "bbbbbb"
    error = refusal(probe_server, link(start=[allow("a")]), "default", link(start=[allow("b")]))
    assert error["code"] == "guest_error" and "`probe` with `probe`" in error["message"]


def test_biases_add_up_and_each_guest_replaces_only_its_own(probe_server):
    first = link(start=[{"bias": [[letter("a"), 200], [letter("b"), 300]]}])
    second = link(start=[{"bias": [[letter("a"), 200]]}], steps=[[2, {"bias": []}]])
    assert text(chained(probe_server, first, second)) == "aaabbb"


def test_directions_add_up(probe_server):
    def steered(*directions):
        links = [link(start=[{"steer": [1, direction]}]) for direction in directions]
        return kept(chained(probe_server, *links), "logprob")

    size = 2**-9
    left, right = [size] * 32 + [0] * 32, [0] * 32 + [size] * 32
    assert steered(left, right) == steered([size] * 64) != steered(left)


def test_the_temperature_that_was_set_last_holds(probe_server):
    greedy = text(chained(probe_server, link(start=[PRINTABLE]), max_tokens=20))
    hot, cold = (link(start=[PRINTABLE, {"temperature": value}]) for value in (50, 0))
    assert text(chained(probe_server, hot, cold, max_tokens=20, seed=1)) == greedy
    assert text(chained(probe_server, cold, hot, max_tokens=20, seed=1)) != greedy


def test_guests_force_one_after_another_but_not_at_once(probe_server):
    first = link(start=[{"force": [letter("x"), letter("y")]}])
    assert text(chained(probe_server, first, link(steps=[[1, {"force": [letter("z")]}]]), max_tokens=3)) == "xyz"
    assert "has forced tokens queued" in refusal(probe_server, first, link(steps=[[0, {"say": "z"}]]))["message"]


def test_the_first_halt_ends_the_turn_and_later_guests_get_no_tick(probe_server):
    first, second = link(steps=[[1, {"halt": "first"}]]), link(steps=[[1, "slots"], [1, {"halt": "second"}]])
    reply = chained(probe_server, first, second, logit_bias=only("a"))
    assert (text(reply), reply["extra"]["halt_reason"]) == ("aa", "first")
    assert noted(reply, 1) == [(None, "finish")]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("phrases", [("ab", "cc"), ("abc", "ba"), ("b", "caac"), ("aaa", "cbcb", "bb")])
def test_each_of_several_phrase_bans_holds(probe_server, phrases, seed):
    fields = RANDOM | {"seed": seed}
    free = text(chained(probe_server, **(fields | {"max_tokens": 400})))
    assert any(phrase in free for phrase in phrases)
    reply = chained(probe_server, *map(ban, phrases), **fields)
    assert len(text(reply)) == 60 and not any(phrase in text(reply) for phrase in phrases)
    streamed = probe_server.stream(COMPLETIONS, prompt=PROMPT, extra={"controller": list(map(ban, phrases))}, **fields)
    assert text_of(streamed) == text(reply)


@pytest.mark.parametrize("order", [1, -1])
def test_a_rewind_takes_the_other_guests_back_with_their_settings(probe_server, order):
    # A script's step runs once, so it runs again only if the guest never saw it.
    biased = link(start=[{"bias": [[letter("a"), 200]]}], steps=[[2, {"bias": [[letter("b"), 200]]}], [2, "slots"]])
    rewinder = link(start=[{"withhold": 3}], steps=[[4, {"rewind": 4}]])
    reply = chained(probe_server, *[biased, rewinder][::order])
    assert text(reply) == "aaabbb"
    assert noted(reply, int(order < 0)) == [(2, "slots"), (2, "slots"), (None, "finish")]


def test_a_rewind_restores_another_guests_forced_tokens_and_voids_its_halt(probe_server):
    speaker = link(start=[{"force": list(map(letter, "wxyz"))}], steps=[[3, {"halt": "said"}]])
    reply = chained(probe_server, speaker, link(start=[{"withhold": 1}], steps=[[2, {"rewind": 2}]]))
    assert (text(reply), reply["extra"]["halt_reason"]) == ("wxyz", "said")


def test_a_guest_rewinds_only_as_far_as_it_withholds(probe_server):
    reply = chained(probe_server, link(start=[{"withhold": 8}, PRINTABLE]), link(steps=[[4, {"rewind": 5}]]))
    assert [step["step"] for step in reply["extra"]["trace"]["steps"] if step["rewound"]] == [4]


def test_the_trace_says_which_guest_did_what(probe_server):
    first, second = link(start=[PRINTABLE], steps=[[1, {"say": "a"}]]), link(steps=[[1, {"temperature": 0}]])
    extra = chained(probe_server, first, second)["extra"]
    assert [guest["name"] for guest in extra["guests"]] == ["probe", "probe", "default"]
    assert extra["trace"]["start"] == [{"guest": 0, "action": "allow"}]
    assert extra["trace"]["steps"][1]["actions"] == [
        {"guest": 0, "action": "force"},
        {"guest": 1, "action": "temperature"},
    ]


def test_a_chain_replays(probe_server, probe, tmp_path):
    reader = link(steps=[[step, "observe"] for step in range(0, 60, 7)])
    reply = chained(probe_server, ban("ab"), reader, ban("cc"), record=True, **RANDOM)
    rewinders = {each["guest"] for step in reply["extra"]["trace"]["steps"] for each in step["actions"]}
    assert rewinders == {0, 2}
    (tmp_path / "saved.json").write_text(json.dumps(reply))
    whole = run("guest", "replay", tmp_path / "saved.json", "--data", tmp_path, "--guests", probe_server.guests_dir)
    assert (whole.returncode, whole.stdout.count("no difference")) == (0, 4), whole.stdout + whole.stderr
    one = run("guest", "replay", tmp_path / "saved.json", "--data", tmp_path, "--guest", probe)
    assert (one.returncode, one.stdout.count("no difference in 62 calls")) == (0, 1), one.stdout + one.stderr


def test_a_guest_that_has_read_too_much_fails_only_when_it_must_be_taken_back(serve, tiny_llama, probe):
    server = serve(tiny_llama, {"guests.limits.journal_mib": 0}, guests=[probe])
    assert text(chained(server, "default", ban("b"), logit_bias=only("a"))) == "aaaaaa"
    assert "journal_mib" in refusal(server, "default", link(steps=[[0, {"rewind": 1}]]))["message"]
