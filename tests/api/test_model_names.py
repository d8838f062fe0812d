"""Which values of `model` are served. A profile may be a guard, so a misspelt one must not run without it."""

import pytest
from exchanges import CHAT, COMPLETIONS, RESPONSES, greeting, refusal

from support import Server

PROFILES = {"safe": {"trace": True}}


@pytest.fixture(scope="module")
def profiled(tiny_llama):
    with Server(tiny_llama, config={"model": {"name": "tiny:1b"}, "profiles": PROFILES}) as server:
        yield server


@pytest.fixture(scope="module")
def aliased(tiny_llama):
    config = {"model": {"name": "tiny", "aliases": ["gpt-oss:20b", "old:safe"]}, "profiles": PROFILES}
    with Server(tiny_llama, config=config) as server:
        yield server


def is_guarded(server, name) -> bool:
    return "trace" in server.chat(**greeting(CHAT, 1), model=name)["extra"]


@pytest.mark.parametrize("name", ["any:saef", "tiny:1b:saef", "any:Safe", "any:", "any:safe:latest"])
def test_a_suffix_that_is_no_profile_is_refused_with_those_that_are(profiled, name):
    for route in [CHAT, COMPLETIONS, RESPONSES]:
        error = refusal(profiled.post(route, **greeting(route), model=name), 404)
        assert (error["code"], error["param"]) == ("model_not_found", "model") and '"safe"' in error["message"]


def test_the_served_name_is_taken_whole_and_a_profile_may_follow_any_name(profiled):
    expected = {"tiny:1b": False, "any": False, "tiny:1b:safe": True, "any:safe": True}
    assert {name: is_guarded(profiled, name) for name in expected} == expected


def test_an_alias_is_taken_whole(aliased):
    expected = {"gpt-oss:20b": False, "old:safe": False, "gpt-oss:20b:safe": True}
    assert {name: is_guarded(aliased, name) for name in expected} == expected
    refusal(aliased.post(CHAT, **greeting(CHAT), model="gpt-oss:120b"), 404)


def test_aliases_are_listed_and_can_be_retrieved(aliased):
    names = [model["id"] for model in aliased.get("/v1/models")["data"]]
    assert names == ["tiny", "gpt-oss:20b", "old:safe", "tiny:safe"]
    assert [aliased.get(f"/v1/models/{name}")["id"] for name in names] == names
    refusal(aliased.http.get("/v1/models/any:saef"), 404)


def test_a_server_without_profiles_serves_a_name_with_a_colon(tiny_server):
    assert tiny_server.chat(**greeting(CHAT, 1), model="gpt-oss:20b")["model"] == tiny_server.model
