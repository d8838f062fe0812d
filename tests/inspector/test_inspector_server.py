"""The inspector and the server's state: keys, reloads and outages."""

import signal
from hashlib import sha256

import httpx
from inspecting import CHAT
from playwright.sync_api import expect

from support import ROOT

KEY = "inspector-test-key"
BUILT = ROOT / "guests" / "built" / "controller"


def test_the_page_needs_no_key_but_what_it_shows_does(inspect, serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": [KEY]}, api_key=KEY)
    response = httpx.get(server.url, trust_env=False, timeout=60)
    policy = response.headers["content-security-policy"]
    assert response.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy

    inspector = inspect(server)
    refusal = inspector.page.locator("#refusal")
    expect(refusal).to_contain_text("needs an API key")
    inspector.use_key("wrong")
    expect(refusal).to_contain_text("does not know this API key")
    inspector.field("API key").fill(KEY)
    inspector.field("API key").press("Enter")
    expect(refusal).to_be_hidden()
    (reply,) = inspector.send("Hello.")
    assert reply.locator(".token").count() > 0


def test_a_reload_and_its_error_show_as_they_happen(inspect, serve, tiny_llama):
    server = serve(tiny_llama)
    inspector = inspect(server)
    inspector.pick("Controller", "loop-breaker")  # Waits for the first listing.
    log = inspector.page.get_by_role("log")

    def install(content: bytes) -> str:
        draft = server.guests_dir / ".draft"
        draft.write_bytes(content)
        draft.replace(server.guests_dir / "mine.wasm")
        return sha256(content).hexdigest()[:8]

    first = install((BUILT / "default.wasm").read_bytes())
    expect(log).to_contain_text(f"mine loaded: {first}")
    inspector.pick("Controller", "mine")
    install(b"not a guest")
    expect(log).to_contain_text(f"mine did not load, so {first} stays: ")
    second = install((BUILT / "loop-breaker.wasm").read_bytes())
    expect(log).to_contain_text(f"mine reloaded: {second}")
    (reply,) = inspector.send("Hello.")
    expect(reply.get_by_role("heading").first).to_contain_text(f"mine {second}")


def test_a_missing_key_is_explained_wherever_it_is_missed(inspect, serve, tiny_llama):
    inspector = inspect(serve(tiny_llama, {"server.api_keys": [KEY]}, api_key=KEY))
    inspector.browse("mine")
    (reply,) = inspector.send("Hello.")
    expect(reply.get_by_role("alert")).to_contain_text("needs an API key")
    expect(inspector.page.locator("#memory-status")).to_contain_text("needs an API key")
    inspector.use_key("\u201ccurly\u201d")
    expect(inspector.page.locator("#refusal")).to_contain_text("does not know this API key")


def test_the_key_banner_goes_when_the_server_stops_needing_a_key(inspect, serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": [KEY]})
    inspector = inspect(server)
    inspector.browse("mine")
    expect(inspector.page.locator("#refusal")).to_contain_text("needs an API key")
    server.stop()
    serve(tiny_llama, port=server.port)
    expect(inspector.page.locator("#refusal")).to_be_hidden()
    expect(inspector.page.locator("#memory-status")).to_have_text("0 episodes in mine")


def test_a_late_answer_to_the_previous_key_does_not_hide_the_banner(inspect, serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": [KEY]}, api_key=KEY)
    inspector = inspect(server)
    refusal = inspector.page.locator("#refusal")
    expect(refusal).to_contain_text("needs an API key")
    held = []

    def hold_good_key(route):
        return held.append(route) if KEY in route.request.headers.get("authorization", "") else route.continue_()

    inspector.page.route("**/v1/guests", hold_good_key)
    inspector.use_key(KEY)
    inspector.use_key("wrong")
    expect(refusal).to_contain_text("does not know this API key")
    inspector.hold("**/v1/guests")  # No later poll can put the banner back.
    inspector.release(held)
    assert "does not know this API key" in refusal.text_content()


def test_a_dead_server_is_explained_and_the_message_is_kept(inspect, serve, tiny_llama):
    server = serve(tiny_llama)
    inspector = inspect(server)
    server.stop()
    inspector.browse("mine")
    (reply,) = inspector.send("Hello.")
    for place in [reply.get_by_role("alert"), *map(inspector.page.locator, ["#refusal", "#memory-status"])]:
        expect(place).to_contain_text("The server cannot be reached")
    expect(inspector.field("Message")).to_have_value("Hello.")


def test_a_proxys_error_page_is_explained(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.page.route(CHAT, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    (reply,) = inspector.send("Hello.")
    expect(reply.get_by_role("alert")).to_contain_text("did not come from ws-host")


def test_a_connection_that_breaks_in_a_reply_is_explained(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.script_streams()
    turn = inspector.begin("Hello.")
    inspector.stream("Good")
    inspector.page.evaluate("scripted.streams[0].error(new TypeError('network error'))")
    expect(turn.get_by_role("alert")).to_contain_text("connection to the server was lost")


def test_a_hung_server_is_reported_until_it_answers_again(inspect, serve, tiny_llama):
    server = serve(tiny_llama)
    inspector = inspect(server)
    banner, health = inspector.page.locator("#refusal"), inspector.page.locator("#health")
    expect(health).to_contain_text(server.model)
    server.process.send_signal(signal.SIGSTOP)
    try:
        turn = inspector.begin("Hello.")
        expect(banner).to_contain_text("not answering")
        expect(health).to_have_text("Not connected")
        expect(turn.get_by_role("status")).to_contain_text("gone silent")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(turn.locator(".token").first).to_be_attached()
    expect(turn.get_by_role("status")).to_have_count(0)
    expect(banner).to_be_hidden()


def test_the_theme_follows_the_system_unless_one_is_picked(inspect, tiny_server):
    inspector = inspect(tiny_server)

    def is_dark() -> bool:
        colour = inspector.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    assert not is_dark()
    inspector.page.emulate_media(color_scheme="dark")
    assert is_dark()
    inspector.picker("Theme").select_option("Light")
    assert not is_dark()
