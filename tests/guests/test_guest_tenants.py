"""A tenant's own required guests and limits, which a half-saved config cannot remove."""

import json

import pytest
from probing import PROMPT, ban, letter, only

from api.exchanges import COMPLETIONS
from support import Server, run

KEYS = [{"key": "one", "tenant": "limited"}, {"key": "two", "tenant": "free"}]
LIMITED = {"required": [ban("b")], "guests": ["loop-breaker"], "extra": ["controller", "gate"]}
CONFIG = {
    "server": {"api_keys": KEYS},
    "guests": {"required": [ban("a")]},
    "profiles": {"traced": {"controller": ban("z"), "trace": True}},
    "tenants": {"limited": LIMITED},
}


def post(server, key: str, headers=None, **fields):
    bias = only("a") | {letter("b"): 70, letter("c"): 40}
    body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logit_bias": bias} | fields
    return server.http.post(COMPLETIONS, json=body, headers={"Authorization": f"Bearer {key}"} | (headers or {}))


def said(server, key: str, **fields) -> str:
    return post(server, key, **fields).raise_for_status().json()["choices"][0]["text"]


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Server(tiny_llama, config=CONFIG, api_key="two") as server:
        yield server


def test_a_tenant_runs_under_its_own_guests_and_everybodys(server):
    assert (said(server, "one"), said(server, "two")) == ("ccc", "bbb")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"extra": {"controller": ["loop-breaker", ban("z")]}}, "extra.controller"),
        ({"extra": {"trace": True}}, "extra.trace"),
        ({"extra": {"hooks": False}}, "extra.hooks"),
        ({"headers": {"X-Memory-Namespace": "notes"}}, "extra.memory"),
    ],
)
def test_what_a_tenant_may_not_use_is_refused_by_name(server, fields, param):
    response = post(server, "one", **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (403, param)
    assert post(server, "two", **fields).status_code == 200


def test_it_may_use_the_listed_guests_the_defaults_and_any_profile(server):
    assert said(server, "one", extra={"controller": "loop-breaker", "gate": "default", "trace": False}) == "ccc"
    assert said(server, "one", model="any:traced") == "ccc"


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ({"limted": LIMITED}, "tenants.limted: no key"),
        ({"limited": {"extra": ["traces"]}}, "found `traces`"),
        ({"limited": {"require": ["tripwire"]}}, "unknown field `require`"),
        ({"limited": {"required": [None]}}, "tenants.limited.required"),
    ],
)
def test_a_rule_that_would_not_apply_is_refused(tiny_llama, tmp_path, tenants, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"tenants": tenants}))
    result = run("serve", "--model", tiny_llama, "--port", 0, "--data", tmp_path, "--config", tmp_path / "config.json")
    assert result.returncode != 0 and cause in result.stderr, result.stderr


def test_a_reload_can_change_a_rule_and_revoke_a_key_but_removes_no_rule(serve, tiny_llama, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(CONFIG))
    server = serve(tiny_llama, config=file, api_key="two")
    cuts = [{"guests": {}}, {"tenants": {}}] + [{"tenants": {"limited": LIMITED | {key: None}}} for key in LIMITED]
    for cut in cuts:
        server.save(file, json.dumps(CONFIG | cut))
    assert server.logs().count("only a restart can remove it") == len(cuts)
    assert said(server, "one") == "ccc"

    server.save(file, json.dumps(CONFIG | {"guests": {"required": ban("c")}, "server": {"api_keys": KEYS[1:]}}))
    assert (said(server, "two"), post(server, "one").status_code) == ("aaa", 401)


def test_a_server_with_no_keys_follows_the_rules_of_the_default_tenant(serve, tiny_llama):
    assert said(serve(tiny_llama, config={"tenants": {"default": {"required": ban("a")}}}), "unused") == "bbb"
