"""What the inspector shows of a reply, against what the API says of the same request."""

import json
import re

import pytest
from inspecting import CHAT, MARKUP, chart, repeated, visible_text
from playwright.sync_api import expect

PROMPT = "Tell me about the tide."


def test_tokens_are_coloured_by_entropy_and_show_their_alternatives(inspect, tiny_server):
    inspector = inspect(tiny_server)
    (reply,) = inspector.send(PROMPT)
    answer = repeated(tiny_server, inspector.sent[0])
    steps, choice = answer["extra"]["trace"]["steps"], answer["choices"][0]

    tokens = reply.locator(".token")
    heats = tokens.evaluate_all("all => all.map(token => +token.style.getPropertyValue('--heat'))")
    assert heats == pytest.approx([min(step["entropy"] / 5, 1) for step in steps], abs=0.02)
    assert visible_text(reply).rstrip("\ufffd") == choice["message"]["content"].rstrip("\ufffd")

    tokens.first.hover()
    alternatives = inspector.page.get_by_role("tooltip").locator("li code")
    expect(alternatives).to_have_count(5)
    expected = [other["token"] for other in choice["logprobs"]["content"][0]["top_logprobs"]]
    assert [json.loads(text) for text in alternatives.all_text_contents()] == expected


def test_the_slots_are_drawn_as_a_heat_map(inspect, tiny_server):
    inspector = inspect(tiny_server)
    (reply,) = inspector.send(PROMPT)
    trace = repeated(tiny_server, inspector.sent[0])["extra"]["trace"]
    read = "map => [...map.getContext('2d').getImageData(0, 0, map.width, map.height).data]"
    drift = list(zip(*(step["slot_drift"] for step in trace["steps"]), strict=True))
    for title, rows in [("Slot drift", drift), ("Slots at the end", trace["slots"])]:
        assert len(rows) == 6
        sizes = [abs(value) for row in rows for value in row]
        opacities = chart(reply, title).locator("canvas").evaluate(read)[3::4]
        assert opacities == pytest.approx([255 * size / max(sizes) for size in sizes], abs=8)


def test_two_controllers_answer_side_by_side_and_rewound_tokens_are_marked(inspect, tiny_server):
    content = tiny_server.chat(PROMPT, max_tokens=12)["choices"][0]["message"]["content"]
    phrase = max(re.findall(r"[!-~]+", content), key=len)
    inspector = inspect(tiny_server)
    inspector.page.get_by_label("Compare").check()
    inspector.pick("Controller B", "phrase-ban", phrases=[phrase])
    first, second = inspector.send(PROMPT)

    assert phrase in visible_text(first) and phrase not in visible_text(second)
    assert first.locator(".rewound").count() == 0
    assert phrase in "".join(second.locator(".rewound").all_text_contents())
    left, right = first.bounding_box(), second.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert inspector.sent[0]["seed"] == inspector.sent[1]["seed"]

    inspector.send("Go on.")
    assert [message["content"] for message in inspector.sent[-1]["messages"]] == [PROMPT, content, "Go on."]


def test_forced_tokens_are_marked(inspect, serve, tiny_gpt_oss):
    server = serve(tiny_gpt_oss)
    inspector = inspect(server)
    inspector.pick("Controller", "reasoning-budget", tokens=2, always_reason=True)
    (reply,) = inspector.send(PROMPT)
    steps = repeated(server, inspector.sent[0])["extra"]["trace"]["steps"]
    forced = reply.locator(".forced").all_text_contents()
    assert forced == [step["text"] for step in steps if step["forced"]] and "<|channel|>" in forced


def test_a_split_character_is_shown_whole_and_an_unfinished_one_stays_in_its_token(inspect, tiny_server):
    draw = """async texts => {
        const { drawTokens } = await import("./inspector/tokens.js");
        const container = document.createElement("div");
        drawTokens(container, texts.map(text => ({ text, entropy: 0 })), [], () => {});
        return [...container.children].map(token => token.textContent);
    }"""
    shown = inspect(tiny_server).page.evaluate(draw, [r"bytes:\xc3", r"bytes:\xa9", r"bytes:a\xe2", "<|end|>"])
    assert shown == ["", "\u00e9", "a\ufffd", "<|end|>"]


def test_a_gates_options_show_in_its_chart(inspect, tiny_server):
    inspector = inspect(tiny_server)
    for threshold, strength in [(0, 1), (100, 0)]:
        inspector.pick("Gate", "default", threshold=threshold)
        (reply,) = inspector.send(PROMPT)
        expect(chart(reply, "Gate strength").locator("span").first).to_have_text(f"KV max {strength}")
    expect(chart(reply, "Delta norms")).to_contain_text("residual max 0")


def test_the_plain_model_runs_no_guest(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.pick("Controller", "none: the plain model")
    (reply,) = inspector.send(PROMPT)
    expect(chart(reply, "Gate strength")).to_contain_text("KV –")
    assert visible_text(reply) and inspector.sent[0]["extra"]["hooks"] is False


def test_compared_replies_show_the_options_that_they_ran_with(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.page.get_by_label("Compare").check()
    inspector.pick("Controller", "loop-breaker", repeats=3)
    inspector.pick("Controller B", "loop-breaker", repeats=5)
    inspector.pick("Gate", "default", threshold=2)
    first, second = inspector.send(PROMPT)
    inspector.pick("Controller", "loop-breaker", repeats=9)
    expect(first.locator(".options li")).to_have_text(['options {"repeats":3}', 'gate default {"threshold":2}'])
    expect(second.locator(".options li")).to_have_text(['options {"repeats":5}', 'gate default {"threshold":2}'])


def test_warnings_are_shown_with_their_reply_as_text(inspect, tiny_server):
    warnings = [{"code": "clipped", "message": "The direction was clipped."}, {"code": "other", "message": MARKUP}]

    def warn(route):
        body = route.fetch().text().replace('"extra":{', f'"extra":{{"warnings":{json.dumps(warnings)},')
        route.fulfill(body=body, content_type="text/event-stream")

    inspector = inspect(tiny_server)
    (quiet,) = inspector.send(PROMPT)
    inspector.page.route(CHAT, warn)
    (warned,) = inspector.send(PROMPT)
    expect(warned.get_by_role("status")).to_have_text([warning["message"] for warning in warnings])
    expect(warned.get_by_role("status").last).to_be_in_viewport()
    assert warned.locator(".warning *").count() == 0 and quiet.get_by_role("status").count() == 0


@pytest.mark.parametrize("label", ["Controller", "Gate", "Memory policy"])
def test_an_options_error_says_which_kind_of_guest_refused(inspect, tiny_server, label):
    inspector = inspect(tiny_server)
    inspector.field("Namespace").fill("refusals")
    inspector.pick(label, "default", no_such_option=1)
    (reply,) = inspector.send(PROMPT)
    expect(reply.get_by_role("alert")).to_contain_text(f"The {label.lower()} refused to start")


def test_bad_options_are_explained(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.pick("Controller", "loop-breaker", no_such_option=1)
    (reply,) = inspector.send(PROMPT)
    expect(reply.get_by_role("alert")).to_contain_text("no_such_option")
    expect(inspector.field("Message")).to_have_value(PROMPT)

    inspector.field("Controller options").fill("{")
    inspector.press("Send")
    expect(inspector.page.locator("#problem")).to_contain_text("Controller options are not JSON")
    expect(inspector.field("Controller options")).to_be_focused()
    assert len(inspector.sent) == 1


def test_markup_in_a_reply_stays_text(inspect, tiny_server):
    """A random model writes no markup, so its stream is rewritten on the way to the page."""

    def rewrite(route):
        body = route.fetch().text()
        quoted = json.dumps(MARKUP)
        body = re.sub(r'"(content|token|text)":"(?:[^"\\]|\\.)*"', lambda found: f'"{found[1]}":{quoted}', body)
        route.fulfill(body=body, content_type="text/event-stream")

    inspector = inspect(tiny_server)
    inspector.page.route(CHAT, rewrite)
    (reply,) = inspector.send(PROMPT)
    reply.locator(".token").first.focus()
    expect(reply.locator(".token").first).to_have_text(MARKUP)
    expect(inspector.page.get_by_role("tooltip")).to_contain_text("<b>bold</b>")
    assert inspector.page.locator(".tokens :is(img, b), #tip :is(img, b)").count() == 0


def test_a_reply_can_be_read_by_keyboard(inspect, tiny_server):
    inspector = inspect(tiny_server)
    (reply,) = inspector.send(PROMPT)
    keyboard, tip = inspector.page.keyboard, inspector.page.get_by_role("tooltip")
    last = reply.locator(".token").count() - 1
    for key, step in [("Shift+Tab", 0), ("ArrowRight", 1), ("End", last), ("ArrowLeft", last - 1)]:
        keyboard.press(key)
        expect(tip).to_contain_text(f"step {step} ·")
    expect(chart(reply, "Entropy")).not_to_contain_text("max")
    keyboard.press("Escape")
    expect(tip).to_be_hidden()
    keyboard.press("Tab")
    expect(inspector.field("Message")).to_be_focused()


def test_a_reply_shows_what_its_controller_did_and_names_the_required_guests(inspect, serve, tiny_llama, probe):
    required = {"name": "phrase-ban", "options": {"phrases": ["bluebird"]}}
    inspector = inspect(serve(tiny_llama, {"guests.required": required}, guests=[probe]))
    inspector.pick(
        "Controller", "probe", start=[{"say": "a b"}], steps=[[0, {"temperature": 0}], [1, {"halt": "done"}]]
    )
    (reply,) = inspector.send(PROMPT)
    expect(reply.locator(".required")).to_have_text("phrase-ban")
    expect(reply.locator(".deeds")).to_have_text("probe: force")
    reply.locator(".token").first.focus()
    expect(inspector.page.get_by_role("tooltip")).to_contain_text("probe: temperature")
