"""Only the operator sees a guest's assets, and the options that the config gives it."""

import pytest
from probing import PROMPT, tripwire_asset

from support import Server

KEY, ADMIN_KEY, SECRET = "client-test-key", "admin-test-key", "bluebird"
PROFILES = {
    "banned": {"controller": {"name": "phrase-ban", "options": {"phrases": [SECRET]}}},
    "broken": {"controller": {"name": "loop-breaker", "options": {"max_period": SECRET}}},
    "gated": {"gate": {"name": "default", "options": {"threshold": 0.4375}}},
    "picky": {"memory_policy": {"name": "default", "options": {"floor": 0.4375}}, "memory": {"namespace": "notes"}},
    "recorded": {"controller": "tripwire", "record": True},
}
RECORD = {"record": True}
# The fields of a request whose recordings hold something of the operator's, and a piece of that.
REVEALING = {
    "asset": ({"extra": RECORD | {"controller": "tripwire"}}, tripwire_asset(-1).encode().hex()),
    "controller-options": ({"model": "any:banned", "extra": RECORD}, SECRET),
    "gate-options": ({"model": "any:gated", "extra": RECORD}, "0.4375"),
    "memory-policy-options": ({"model": "any:picky", "extra": RECORD}, "0.4375"),
    "asked-by-a-profile": ({"model": "any:recorded"}, tripwire_asset(-1).encode().hex()),
}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests") / "tripwire.assets"
    folder.mkdir()
    (folder / "probe.json").write_text(tripwire_asset(-1))
    (folder / "other.json").write_text(f'"{SECRET}"')
    return folder


@pytest.fixture(scope="module")
def keyed(tiny_llama, assets):
    config = {"server": {"api_keys": [KEY], "admin_key": ADMIN_KEY}, "profiles": PROFILES}
    with Server(tiny_llama, config=config, guests=[assets], api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def local(tiny_llama, assets):
    with Server(tiny_llama, config={"profiles": PROFILES}, guests=[assets]) as server:
        yield server


def ask(server, fields: dict, headers: dict | None = None):
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1} | fields
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def check_refused(response):
    assert response.status_code == 403, response.text
    error = response.json()["error"]
    assert (error["code"], error["param"]) == ("admin_key_required", "extra.record")


@pytest.mark.parametrize("case", REVEALING)
def test_a_client_cannot_record_them_and_the_admin_key_can(keyed, case):
    fields, secret = REVEALING[case]
    check_refused(ask(keyed, fields))
    check_refused(ask(keyed, fields | {"stream": True}))
    assert secret in ask(keyed, fields, {"X-Admin-Key": ADMIN_KEY}).text


@pytest.mark.parametrize("given", ["", KEY, ADMIN_KEY[:-1]])
def test_nothing_else_passes_for_the_admin_key(keyed, given):
    check_refused(ask(keyed, REVEALING["asset"][0], {"X-Admin-Key": given}))


def test_a_client_records_a_guest_with_its_own_options(keyed):
    extra = RECORD | {"controller": {"name": "phrase-ban", "options": {"phrases": ["mine"]}}}
    response = ask(keyed, {"model": "any:banned", "extra": extra})
    assert len(response.json()["extra"]["recordings"]) == 2 and SECRET not in response.text


@pytest.mark.parametrize("case", REVEALING)
def test_whoever_starts_a_local_server_without_keys_records_anything(local, case):
    fields, secret = REVEALING[case]
    assert secret in ask(local, fields).text


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP"])
def test_a_client_behind_a_proxy_is_not_that_user(local, header):
    check_refused(ask(local, REVEALING["asset"][0], {header: "192.0.2.1"}))


@pytest.mark.parametrize(
    "opening", [{"server.allowed_hosts": ["proxy.example"]}, {"server.cors_origins": ["*"]}], ids=str
)
def test_nor_is_a_client_of_a_server_that_is_set_up_for_others(serve, tiny_llama, assets, opening):
    check_refused(ask(serve(tiny_llama, opening, guests=[assets]), REVEALING["asset"][0]))


def test_a_refusal_that_quotes_a_profiles_options_goes_only_to_the_operator(keyed):
    response = ask(keyed, {"model": "any:broken"})
    assert response.status_code == 400 and "loop-breaker" in response.text and SECRET not in response.text
    assert SECRET in keyed.logs()
    assert SECRET in ask(keyed, {"model": "any:broken"}, {"X-Admin-Key": ADMIN_KEY}).text


def test_nor_is_a_client_told_the_default_options(serve, tiny_llama):
    config = {"server": {"api_keys": [KEY]}, "guests": {"default_options": {"gate": {"threshold": SECRET}}}}
    response = ask(serve(tiny_llama, config=config, api_key=KEY), {})
    assert response.status_code == 400 and SECRET not in response.text


def test_a_refusal_does_not_quote_an_asset_to_a_client(keyed):
    response = ask(keyed, {"extra": {"controller": {"name": "tripwire", "options": {"asset": "other.json"}}}})
    assert response.status_code == 400 and SECRET not in response.text
