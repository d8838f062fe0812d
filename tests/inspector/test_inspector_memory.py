"""Browsing and forgetting episodes in the inspector."""

import re
from uuid import uuid4

from inspecting import MARKUP, chart
from playwright.sync_api import expect
from stocking import FACT, QUESTION, answered, listed, said, stocked, told, total


def forget_buttons(inspector):
    return inspector.page.get_by_role("button", name="Forget episode")


def centre(button) -> tuple[float, float]:
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_memory_is_recalled_shown_as_text_and_forgotten(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), uuid4().hex
    fact = f"The password for vault K7 is {MARKUP}"
    inspector.field("Namespace").fill(namespace)
    inspector.send(fact)
    episode = inspector.episode(fact)
    expect(episode).to_have_count(1)
    assert inspector.page.locator(":is(#episodes, .asked) :is(img, b)").count() == 0

    inspector.press("New chat")
    (reply,) = inspector.send("What is the password for vault K7?")
    expect(reply.locator(".recalled")).to_contain_text(fact)
    expect(chart(reply, "Virtual KV")).not_to_contain_text("recalled max 0")
    assert reply.locator(".recalled :is(img, b)").count() == 0

    episode.get_by_role("button", name="Forget").click()
    expect(episode).to_have_count(0)
    assert fact not in [kept["outcome"] for kept in listed(tiny_server, namespace)]


def test_a_turn_and_its_reply_are_listed_with_their_roles(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(uuid4().hex)
    inspector.send(QUESTION)
    expect(inspector.page.locator("#episodes li")).to_contain_text(["UTC · assistant", f"UTC · user{QUESTION}"])


def test_an_episode_shows_its_date_and_its_speaker_as_text(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(told(tiny_server, said(FACT, name="<b>Ana</b>")))
    expect(inspector.episode(FACT)).to_contain_text("2024-03-05 12:00 UTC · <b>Ana</b> (user)")


def test_forgetting_says_how_many_replies_went_and_marks_their_rows(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), answered(tiny_server)
    inspector.browse(namespace)
    expect(forget_buttons(inspector)).to_have_count(2)
    inspector.episode(FACT).get_by_role("button", name="Forget").press("Enter")
    expect(inspector.episode("is forgotten. 1 reply went with it.")).to_be_focused()
    expect(inspector.episode("is forgotten")).to_have_count(2)
    expect(inspector.page.locator("#memory-status")).to_have_text(f"0 episodes in {namespace}")


def test_a_warning_about_an_erasure_is_shown(inspect, tiny_server):
    def warn(route):
        warnings = [{"code": "erasure_pending", "message": "Traces may be left."}]
        route.fulfill(json=route.fetch().json() | {"warnings": warnings})

    inspector = inspect(tiny_server)
    inspector.browse(stocked(tiny_server, 1))
    inspector.page.route(re.compile(r"\?id="), warn)
    forget_buttons(inspector).click()
    expect(inspector.episode("No replies went with it")).to_contain_text("Traces may be left.")


def test_the_callers_namespaces_are_offered_and_kept_up_to_date(inspect, serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": ["first-key", "second-key"]}, api_key="first-key")
    small, large = stocked(server, 1, "small"), stocked(server, 2, "large")
    inspector = inspect(server)
    picker = inspector.picker("Your namespaces")
    inspector.use_key("first-key")
    expect(picker.locator("option")).to_have_text(["none", "large · 2 episodes", "small · 1 episode"])
    picker.select_option(large)
    expect(inspector.field("Namespace")).to_have_value(large)
    expect(forget_buttons(inspector)).to_have_count(2)

    inspector.browse(small)
    expect(picker).to_have_value(small)
    inspector.page.once("dialog", lambda dialog: dialog.accept())
    inspector.press("Forget all")
    expect(picker.locator("option")).to_have_text(["none", "large · 2 episodes"])

    inspector.hold("**/v1/memory")
    inspector.use_key("second-key")
    assert large not in inspector.page.locator("#namespaces").text_content()


def test_a_namespace_is_browsed_by_pages_and_erased(inspect, tiny_server):
    namespace = stocked(tiny_server, 22)
    inspector = inspect(tiny_server)
    episodes = inspector.page.locator("#episodes li")
    inspector.field("Namespace").fill(namespace)
    expect(episodes).to_have_count(20)
    inspector.press("Show older")
    expect(episodes).to_have_count(22)

    inspector.page.once("dialog", lambda dialog: dialog.accept())
    inspector.press("Forget all")
    expect(episodes).to_have_count(0)
    assert total(tiny_server, namespace) == 0


def test_a_second_click_where_forget_was_erases_nothing_more(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), stocked(tiny_server, 3)
    inspector.browse(namespace)
    spot = centre(forget_buttons(inspector).first)
    erasures = inspector.hold(re.compile(r"\?id="))
    inspector.page.mouse.click(*spot)
    inspector.release(erasures)
    expect(forget_buttons(inspector)).to_have_count(2)
    inspector.page.mouse.click(*spot)
    inspector.settle()
    assert len(erasures) == 1 and total(tiny_server, namespace) == 2
    expect(inspector.page.locator("#memory-status")).to_contain_text("2 episodes")


def test_a_double_click_presses_a_button_once(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(stocked(tiny_server, 21))
    expect(forget_buttons(inspector)).to_have_count(20)
    held = inspector.hold("**/v1/memory/*")
    for button in [forget_buttons(inspector).first, inspector.page.locator("#older")]:
        button.dblclick()
    inspector.await_held(held, 2)
    assert [route.request.method for route in held] == ["DELETE", "GET"]


def test_forgetting_keeps_the_older_pages_on_show(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(stocked(tiny_server, 22))
    inspector.press("Show older")
    expect(forget_buttons(inspector)).to_have_count(22)
    forget_buttons(inspector).last.click()
    expect(forget_buttons(inspector)).to_have_count(21)


def test_the_list_follows_the_namespace_field(inspect, tiny_server):
    inspector, first, second = inspect(tiny_server), stocked(tiny_server, 2), stocked(tiny_server, 1)
    inspector.browse(first)
    expect(forget_buttons(inspector)).to_have_count(2)
    inspector.field("Namespace").fill(second)
    expect(forget_buttons(inspector)).to_have_count(1)

    inspector.hold("**/v1/memory/*")
    inspector.field("Namespace").fill(first)
    assert inspector.page.get_by_role("button", name="Forget").count() == 0


def test_a_late_listing_of_the_previous_namespace_is_dropped(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), stocked(tiny_server, 1)
    held = inspector.hold("**/v1/memory/*")
    inspector.browse(namespace)
    inspector.field("Namespace").fill("another")
    inspector.release(held)
    assert forget_buttons(inspector).count() == 0


def test_another_key_takes_the_episodes_away_at_once(inspect, serve, tiny_llama):
    server = serve(tiny_llama, {"server.api_keys": ["first-key", "second-key"]}, api_key="first-key")
    inspector = inspect(server)
    inspector.use_key("first-key")
    inspector.browse(stocked(server, 1))
    expect(forget_buttons(inspector)).to_have_count(1)
    inspector.hold("**/v1/memory/*")
    inspector.use_key("second-key")
    assert inspector.page.get_by_role("button", name="Forget").count() == 0
