"""Where API keys come from, and what a reload may do to them."""

import pytest
from exchanges import CHAT, greeting

from support import Server

CONFIG = """\
server:
  api_keys:
    - first-test-key
    - key: second-test-key
      tenant: team-a
profiles:
  traced: {trace: true}
"""


def status(server, key=None) -> int:
    return server.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"} if key else {}).status_code


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    "text",
    [
        "server:\n  api_keys:",
        "server:",
        "server:\n  api_keys: []",
        "server:\n  api_keys:\n    - first",
        "server:\n  api_keys:\n    - $",
    ],
    ids=["at-the-keys", "at-the-section", "empty-list", "inside-a-key", "inside-a-variable"],
)
def test_a_file_saved_half_way_leaves_the_keys_in_force(serve, tiny_llama, file, text):
    file.write_text("server:\n  api_keys:\n    - first-test-key\n")
    server = serve(tiny_llama, config=file)
    server.save(file, text)
    assert [status(server, key) for key in [None, "first", "first-test-key"]] == [401, 401, 200]
    assert "server.api_keys" in server.logs() and "first-test-key" not in server.logs()


def test_a_file_cut_at_a_profiles_guest_leaves_that_guest_in_force(serve, tiny_llama, file):
    file.write_text("profiles:\n  safe:\n    controller: loop-breaker\n")
    server = serve(tiny_llama, config=file)
    server.save(file, "profiles:\n  safe:\n    controller:\n")
    assert server.chat("Hello.", model="any:safe", max_tokens=1)["extra"]["guests"][0]["name"] == "loop-breaker"


def test_a_file_cut_inside_a_new_tenant_joins_no_memory(serve, tiny_llama, file):
    start = "server:\n  api_keys:\n    - {key: first-test-key, tenant: team}\n"
    file.write_text(start + "    - second-test-key\n")
    server = serve(tiny_llama, config=file, api_key="first-test-key")
    server.chat("My locker code is 7731.", max_tokens=1, extra={"memory": {"namespace": "notes"}})
    server.http.headers["Authorization"] = "Bearer second-test-key"
    for tenant in ["team", "team-b\n"]:
        server.save(file, start + f"    - key: second-test-key\n      tenant: {tenant}")
        assert server.get("/v1/memory/notes")["total"] == 0
    assert server.logs().count("not reloaded") == 1 and "line break" in server.logs()


def test_a_file_cut_at_a_tenant_moves_no_key_to_another_owner(serve, tiny_llama, file):
    file.write_text(CONFIG)
    server = serve(tiny_llama, config=file, api_key="second-test-key")
    server.chat("My locker code is 7731.", max_tokens=1, extra={"memory": {"namespace": "notes"}})
    for end in ["second-test-key", "tenant:", "tenant: team"]:
        server.save(file, CONFIG[: CONFIG.index(end) + len(end)])
        assert server.get("/v1/memory/notes")["data"][-1]["outcome"] == "My locker code is 7731."


def test_a_file_cut_before_its_profiles_serves_none_of_their_clients_without_one(serve, tiny_llama, file):
    file.write_text(CONFIG)
    server = serve(tiny_llama, config=file, api_key="first-test-key")
    server.save(file, CONFIG.partition("profiles")[0])
    assert server.post(CHAT, **greeting(CHAT), model="any:traced").status_code == 404


def test_a_reload_adds_a_first_key_and_replaces_it(serve, tiny_llama, file):
    file.write_text("server: {max_n: 4}")
    server = serve(tiny_llama, config=file)
    for key, statuses in [("old-key", [401, 200, 401]), ("new-key", [401, 401, 200])]:
        server.save(file, f"server: {{api_keys: [{key}]}}")
        assert [status(server, sent) for sent in [None, "old-key", "new-key"]] == statuses


@pytest.fixture(scope="module")
def expanded(tiny_llama):
    keys = ["${TEAM_KEY}", "$BARE_KEY", "ws-${TEAM_KEY}-2", "$2b$plain"]
    env = {"TEAM_KEY": "team-secret", "BARE_KEY": "bare-secret\n", "BOSS_KEY": "boss-secret"}
    with Server(tiny_llama, config={"server": {"api_keys": keys, "admin_key": "${BOSS_KEY}"}}, env=env) as server:
        yield server


@pytest.mark.parametrize(
    ("written", "key"),
    [("${TEAM_KEY}", "team-secret"), ("$BARE_KEY", "bare-secret"), ("ws-${TEAM_KEY}-2", "ws-team-secret-2")],
)
def test_a_variable_gives_the_key_and_its_name_is_no_key(expanded, written, key):
    assert (status(expanded, key), status(expanded, written)) == (200, 401)


def test_any_other_dollar_sign_is_part_of_the_key(expanded):
    assert status(expanded, "$2b$plain") == 200


def test_the_admin_key_is_expanded_too(expanded):
    headers = [{"Authorization": f"Bearer {key}"} for key in ["boss-secret", "${BOSS_KEY}"]]
    assert [expanded.http.delete("/v1/guests/absent", headers=each).status_code for each in headers] == [404, 401]


@pytest.mark.parametrize(
    ("settings", "env", "cause"),
    [
        ({"api_keys": ["${TEAM_KEY}"]}, {}, "server.api_keys.*TEAM_KEY is not set"),
        ({"api_keys": ["${TEAM_KEY}"]}, {"TEAM_KEY": ""}, "TEAM_KEY is not set, or is empty"),
        ({"api_keys": [{"key": "${TEAM_KEY}", "tenant": "a"}]}, {}, "TEAM_KEY is not set"),
        ({"api_keys": ["${TEAM_KEY:-open}"]}, {}, "expected a variable's name"),
        ({"admin_key": "${BOSS_KEY}"}, {}, "server.admin_key.*BOSS_KEY is not set"),
        ({}, {"WS_HOST_API_KEY": ""}, "WS_HOST_API_KEY is set and holds no key"),
        ({"api_keys": [{"key": "k", "tenant": "a b"}]}, {}, "expected a tenant's name"),
        ({"api_keys": [{"key": "k", "tenant": name} for name in "ab"]}, {}, "both `a` and `b`"),
    ],
    ids=["unset", "empty", "of-a-tenant", "fallback", "admin", "own-variable", "tenants-name", "two-tenants"],
)
def test_a_key_that_cannot_be_known_stops_the_start(serve, tiny_llama, settings, env, cause):
    with pytest.raises(AssertionError, match=f"(?s)exited with 1.*{cause}"):
        serve(tiny_llama, config={"server": settings}, env=env)
