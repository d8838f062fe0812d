"""Keys, and which web pages may use a loopback server. Every request goes to the test's own server."""

import httpx
import pytest
from exchanges import CHAT, COMPLETIONS, RESPONSES, greeting, refusal

from support import Server

KEY, OTHER_KEY, ADMIN_KEY = "first-test-key", "second-test-key", "admin-test-key"
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"


@pytest.fixture(scope="module")
def guarded(tiny_llama):
    keys = {"api_keys": [KEY, OTHER_KEY], "admin_key": ADMIN_KEY}
    config = {"server": keys | {"cors_origins": [FRIEND], "allowed_hosts": ["proxy.example"]}}
    with Server(tiny_llama, config=config, api_key=KEY) as server:
        yield server


def send(server, method, path, key=None, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, server.url + path, headers=headers, trust_env=False, timeout=60, **options)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_generating_takes_any_api_key_and_nothing_else(guarded, route):
    for key in [None, "wrong", KEY[:-1], f"{KEY}x", ADMIN_KEY]:
        assert refusal(send(guarded, "POST", route, key, json=greeting(route)), 401)["code"] == "invalid_api_key"
    for key in [KEY, OTHER_KEY]:
        assert send(guarded, "POST", route, key, json=greeting(route)).status_code == 200


def test_only_health_is_open(guarded):
    expected = {"/health": 200, "/healthz": 200, "/v1/models": 401, "/v1/guests": 401, "/metrics": 401}
    assert {path: send(guarded, "GET", path).status_code for path in expected} == expected


def test_only_the_admin_key_reaches_the_routes_that_change_guests(guarded, tiny_server):
    statuses = [send(guarded, "DELETE", "/v1/guests/absent", key).status_code for key in [None, KEY, ADMIN_KEY]]
    assert statuses == [401, 403, 404]
    assert refusal(send(tiny_server, "PUT", "/v1/guests/new", ADMIN_KEY, content=b""), 403)["code"] == "admin_disabled"


def test_keys_share_no_cached_prefix(guarded):
    request = {"prompt": list(range(100, 400)), "max_tokens": 1}
    usages = [send(guarded, "POST", COMPLETIONS, key, json=request).json()["usage"] for key in [KEY, KEY, OTHER_KEY]]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, True, False]


def test_requests_share_a_cached_prefix_only_under_one_salt(guarded):
    def is_cached(key, salt):
        request = {"prompt": list(range(400, 700)), "max_tokens": 1, "cache_salt": salt}
        reply = send(guarded, "POST", COMPLETIONS, key, json=request).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    turns = [(KEY, "a"), (KEY, "b"), (KEY, None), (OTHER_KEY, "a"), (KEY, "a"), (KEY, None)]
    assert [is_cached(*turn) for turn in turns] == [False, False, False, False, True, True]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_salt_that_cannot_be_honoured_is_refused(guarded, route):
    for salt in [7, "a" * 1025]:
        assert refusal(guarded.post(route, **greeting(route), cache_salt=salt))["param"] == "cache_salt"


def test_a_key_may_come_from_the_environment(serve, tiny_llama):
    server = serve(tiny_llama, env={"WS_HOST_API_KEY": KEY})
    assert [send(server, "GET", "/v1/models", key).status_code for key in [None, KEY]] == [401, 200]


@pytest.mark.parametrize(
    ("header", "value"),
    [("Host", "stranger.example"), ("Host", "localhost.stranger.example"), ("Origin", STRANGER), ("Origin", "null")],
)
def test_a_foreign_host_or_origin_is_refused(tiny_server, header, value):
    response = tiny_server.http.post(CHAT, json=greeting(CHAT), headers={header: value})
    assert refusal(response, 403)["code"] == f"foreign_{header.lower()}"
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_names_and_pages_are_accepted(guarded):
    for headers in [{"Host": f"localhost:{guarded.port}"}, {"Host": "proxy.example"}, {"Origin": guarded.url}]:
        response = guarded.http.get("/v1/models", headers=headers)
        assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


def test_cors_answers_only_a_listed_origin(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = httpx.options(guarded.url + CHAT, headers=asking | {"Origin": FRIEND}, trust_env=False)
    assert preflight.is_success and preflight.headers["access-control-allow-origin"] == FRIEND
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    assert guarded.http.get("/v1/models", headers={"Origin": FRIEND}).headers["access-control-allow-origin"] == FRIEND
    refusal(guarded.http.options(CHAT, headers=asking | {"Origin": STRANGER}), 403)
