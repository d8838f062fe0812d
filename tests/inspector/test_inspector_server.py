"""The inspector and the server's state: keys, reloads and memory."""

from hashlib import sha256
from uuid import uuid4

import httpx
from inspecting import MARKUP, chart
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
    inspector.field("API key").fill("wrong")
    inspector.press("Use key")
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


def test_a_memory_is_recalled_shown_as_text_and_forgotten(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), uuid4().hex
    fact = f"The password for vault K7 is {MARKUP}"
    inspector.field("Namespace").fill(namespace)
    inspector.send(fact)
    episode = inspector.page.locator("#episodes li").filter(has_text=fact)
    expect(episode).to_have_count(1)
    assert inspector.page.locator(":is(#episodes, .asked) :is(img, b)").count() == 0

    inspector.press("New chat")
    (reply,) = inspector.send("What is the password for vault K7?")
    expect(reply.locator(".recalled")).to_contain_text(fact)
    expect(chart(reply, "Virtual KV")).not_to_contain_text("recalled max 0")
    assert reply.locator(".recalled :is(img, b)").count() == 0

    episode.get_by_role("button").click()
    expect(episode).to_have_count(0)
    assert fact not in [kept["outcome"] for kept in tiny_server.get(f"/v1/memory/{namespace}")["data"]]


def test_a_namespace_is_browsed_by_pages_and_erased(inspect, tiny_server):
    namespace = uuid4().hex
    for number in range(22):
        extra = {"memory": {"namespace": namespace, "recall": False}}
        tiny_server.chat(f"Locker L{number} holds parcel {uuid4().hex}.", max_tokens=1, extra=extra)
    total = tiny_server.get(f"/v1/memory/{namespace}")["total"]
    inspector = inspect(tiny_server)
    episodes = inspector.page.locator("#episodes li")
    inspector.field("Namespace").fill(namespace)
    inspector.press("Browse")
    expect(episodes).to_have_count(20)
    inspector.press("Show older")
    expect(episodes).to_have_count(total)

    inspector.page.once("dialog", lambda dialog: dialog.accept())
    inspector.press("Forget all")
    expect(episodes).to_have_count(0)
    assert tiny_server.get(f"/v1/memory/{namespace}")["total"] == 0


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
