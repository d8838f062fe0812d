"""What stays in view while a reply streams, on a desktop and on a phone."""

import pytest
from inspecting import DESKTOP, PHONE
from playwright.sync_api import expect

MANY_LINES = "line\n" * 60

# Whether a pointer at the last character of the reply would touch it.
END_SHOWS = """tokens => {
    const range = document.createRange();
    range.setStart(tokens.lastChild, tokens.lastChild.length - 1);
    range.setEndAfter(tokens.lastChild);
    const { x, y, width, height } = range.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === tokens;
}"""


def end_shows(turn, reply: int = 0) -> bool:
    return turn.locator(".tokens").nth(reply).evaluate(END_SHOWS)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_later_reply_stays_in_view_as_it_streams(inspect, tiny_server, size):
    inspector = inspect(tiny_server)
    inspector.page.set_viewport_size(size)
    inspector.send("Hello.")
    inspector.script_streams()
    turn = inspector.begin("Go on.")
    for word in ["first", "second"]:
        inspector.stream(MANY_LINES + word)
        assert end_shows(turn)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_view_follows_the_compared_reply_that_is_still_streaming(inspect, tiny_server, size):
    inspector = inspect(tiny_server)
    inspector.page.set_viewport_size(size)
    inspector.page.get_by_label("Compare").check()
    inspector.script_streams()
    turn = inspector.begin("Hello.")
    inspector.stream(MANY_LINES + "first", reply=0)
    inspector.stream(MANY_LINES * 2 + "second", reply=1)
    assert end_shows(turn, 0)
    inspector.page.evaluate("scripted.streams[0].close()")
    inspector.stream(" third", reply=1)
    assert end_shows(turn, 1)


def test_a_reader_who_scrolls_up_is_left_there_until_they_scroll_back(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.script_streams()
    turn, view = inspector.begin("Hello."), inspector.page.locator("#turns")

    def scroll(top: int):
        view.evaluate("(view, top) => view.scrollTo(0, top)", top)
        inspector.settle()

    inspector.stream(MANY_LINES + "first")
    scroll(100)
    inspector.stream(MANY_LINES + "second")
    assert view.evaluate("view => view.scrollTop") == 100
    scroll(100_000)
    inspector.stream(MANY_LINES + "third")
    assert end_shows(turn)
    scroll(100)
    inspector.press("Stop")
    expect(turn).to_contain_text("stopped")
    assert view.evaluate("view => view.scrollTop") == 100


def test_stop_stays_in_its_place_on_a_phone(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.page.set_viewport_size(PHONE)
    inspector.script_streams()
    inspector.begin("Hello.")
    stop = inspector.page.locator("#stop")
    place = stop.bounding_box()
    inspector.stream(MANY_LINES + "end")
    assert stop.bounding_box() == place
    expect(stop).to_be_in_viewport(ratio=1)


def test_sending_brings_the_chat_back_from_the_settings_on_a_phone(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.page.set_viewport_size(PHONE)
    inspector.field("Seed").fill("1")
    inspector.script_streams()
    turn = inspector.begin("Hello.")
    inspector.stream("first")
    assert end_shows(turn)
    expect(inspector.page.locator("#stop")).to_be_in_viewport(ratio=1)


def test_long_names_do_not_overflow_a_phone(inspect, serve, tiny_llama):
    long = "w" * 120
    inspector = inspect(serve(tiny_llama, {"model.name": long}))
    inspector.page.set_viewport_size(PHONE)
    inspector.pick("Controller", "phrase-ban", phrases=[long])
    inspector.browse(long)
    inspector.send(f"Locker L1 holds {long}.")
    expect(inspector.page.locator("#memory-status")).to_contain_text(f"in {long}")
    overflowing = "all => all.filter(part => part.scrollWidth > part.clientWidth).map(part => part.tagName)"
    assert inspector.page.locator("html, #turns, aside").evaluate_all(overflowing) == []
