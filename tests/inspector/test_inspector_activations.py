"""Probes, features, the logit lens and the strength slider, against the API's trace of the same request."""

import json
import math
import random
import re
import shutil

import pytest
from inspecting import CHAT, MARKUP, PHONE, repeated, visible_text
from playwright.sync_api import expect

from support import ROOT
from support.server import Server

PROMPT = "Tell me about the tide."
SAE = ROOT / "tests/activations/fixtures/saes/lens-topk"
WIDTH = 64
STEER = {"layer": 1, "vector": [(-1) ** index for index in range(WIDTH)]}


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("assets"), random.Random(0)
    shutil.copytree(SAE, folder / "features.assets/sae")
    layers = [{"layer": 1, "vector": [draw.gauss(0, 0.1) for _ in range(WIDTH)], "bias": 0}]
    (folder / "tripwire.assets").mkdir()
    (folder / "tripwire.assets/probe.json").write_text(json.dumps({"version": 1, "kind": "probe", "layers": layers}))
    with Server(tiny_llama, {"model.precision": "f32"}, guests=list(folder.iterdir())) as server:
        yield server


def trace_of(server, inspector) -> dict:
    return repeated(server, inspector.sent[-1])["extra"]["trace"]


def noted(trace: dict, key: str) -> list:
    return [note["value"] for note in trace["notes"] if note["key"] == key]


def chain(inspector, *controllers: tuple[str, dict]):
    for place, (name, options) in enumerate(controllers, 1):
        if place > 1:
            inspector.press("Chain another controller")
        inspector.pick(f"Controller {place}" if place > 1 else "Controller", name, **options)


def levels(reply, tokens: str = ".token") -> list[float]:
    return reply.locator(tokens).evaluate_all("all => all.map(token => +token.style.getPropertyValue('--level'))")


def last_number(text: str) -> float:
    return float(text.split()[-1])


def rounded(value):
    """The page shows three significant digits."""
    return pytest.approx(value, rel=0.006)


def assert_shows_lens(table, layers: list[dict]):
    expect(table.locator("th")).to_have_text([f"layer {layer['layer']}" for layer in layers])
    guesses = [guess for layer in layers for guess in layer["top"]]
    assert [json.loads(text) for text in table.locator("td code").all_text_contents()] == [it["text"] for it in guesses]
    shares = [last_number(text.removesuffix("%")) for text in table.locator("td").all_text_contents()]
    assert shares == pytest.approx([100 * math.exp(guess["logprob"]) for guess in guesses], abs=0.06)


def slide(inspector, key: str, label: str = "Controller"):
    """Presses a key on the slider, and waits for the rerun to end."""
    with inspector.page.expect_request(CHAT):
        inspector.field(f"{label} strength").press(key)
    expect(inspector.page.locator("#send")).to_be_enabled()


def test_a_probes_score_colours_the_token_that_it_was_read_at(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "tripwire", threshold=1)
    (reply,) = inspector.send(PROMPT)
    scores, tokens = noted(trace_of(server, inspector), "score"), reply.locator(".token")
    assert max(scores) - min(scores) > 0.05

    def backgrounds() -> list[str]:
        return tokens.evaluate_all("all => all.map(token => getComputedStyle(token).backgroundColor)")

    by_entropy = backgrounds()
    reply.get_by_label("Colour by").select_option(label="probe score")
    assert levels(reply) == pytest.approx([*scores[1:], 0], abs=1e-3) and backgrounds() != by_entropy
    assert last_number(reply.get_by_text("Prompt's last token").inner_text()) == rounded(scores[0])
    expect(reply.locator(".legend")).to_contain_text("the value read at it")

    line = inspector.page.get_by_role("tooltip").get_by_text("probe score")
    tokens.nth(2).focus()
    assert last_number(line.inner_text()) == rounded(scores[3])
    tokens.last.focus()
    expect(line).to_have_text("probe score: not read")

    reply.get_by_label("Show values").check()
    assert float(json.loads(tokens.first.evaluate("it => getComputedStyle(it, '::after').content"))) == rounded(
        scores[1]
    )
    reply.get_by_label("Colour by").select_option("entropy")
    assert backgrounds() == by_entropy and reply.locator(".token[data-value]").count() == 0


def test_the_score_that_halts_a_reply_is_on_the_last_token_that_stands(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "tripwire", threshold=1)
    inspector.send(PROMPT)
    scores = noted(trace_of(server, inspector), "score")
    fired = scores.index(max(scores))
    assert fired > 0
    inspector.press("New chat")
    inspector.pick("Controller", "tripwire", threshold=(scores[fired] + max(scores[:fired])) / 2)
    (reply,) = inspector.send(PROMPT)
    reply.get_by_label("Colour by").select_option(label="probe score")
    assert levels(reply, ".token:not(.rewound)") == pytest.approx(scores[1 : fired + 1], abs=1e-3)


@pytest.mark.parametrize("order", [1, -1], ids=["probe first", "probe last"])
def test_scores_stay_with_their_tokens_across_a_rewind(inspect, server, order):
    content = server.chat(PROMPT, max_tokens=12)["choices"][0]["message"]["content"]
    phrase = max(re.findall(r"[!-~]+", content[2:]), key=len)
    inspector = inspect(server)
    chain(inspector, *[("tripwire", {"threshold": 1}), ("phrase-ban", {"phrases": [phrase]})][::order])
    (reply,) = inspector.send(PROMPT)
    trace = trace_of(server, inspector)
    assert any(step["rewound"] for step in trace["steps"])
    latest = {note["step"]: note["value"] for note in trace["notes"] if note["key"] == "score"}
    expected = [latest.get(step["step"] + 1, 0) for step in trace["steps"] if not step["rewound"]]
    reply.get_by_label("Colour by").select_option(label="probe score")
    assert levels(reply, ".token:not(.rewound)") == pytest.approx(expected, abs=1e-3)


def test_any_noted_feature_can_colour_the_tokens(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "features", top=3)
    (reply,) = inspector.send(PROMPT)
    steps = [dict(pairs) for pairs in noted(trace_of(server, inspector), "features")]
    peaks = {feature: max(step.get(feature, 0) for step in steps) for feature in set().union(*steps)}
    picker = reply.get_by_label("Colour by")
    offered = [int(text.split()[1]) for text in picker.locator("optgroup option").all_text_contents()]
    assert offered == sorted(peaks, key=lambda feature: -peaks[feature])

    feature = next(feature for feature in steps[1] if any(feature not in step for step in steps[1:]))
    picker.select_option(index=1 + offered.index(feature))
    assert levels(reply) == pytest.approx(
        [step.get(feature, 0) / peaks[feature] for step in [*steps[1:], {}]], abs=1e-3
    )
    assert last_number(reply.locator(".legend span").first.inner_text()) == rounded(peaks[feature])
    line = inspector.page.get_by_role("tooltip").get_by_text(f"feature {feature}:")
    reply.locator(".token").first.focus()
    assert last_number(line.inner_text()) == rounded(steps[1][feature])
    reply.locator(".token").nth([feature in step for step in steps[1:]].index(False)).focus()
    expect(line).to_contain_text("not in the top")


def test_the_lens_shows_how_each_token_was_predicted(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "lens", top=12)
    (reply,) = inspector.send(PROMPT)
    lenses, panel = noted(trace_of(server, inspector), "lens"), reply.get_by_role("region", name="Logit lens")
    assert_shows_lens(panel, lenses[0])
    reply.locator(".token").nth(2).click()
    inspector.page.keyboard.press("ArrowRight")
    assert_shows_lens(panel, lenses[3])
    expect(panel.locator("tr").last.locator("td").first.locator("mark")).to_be_visible()

    reply.locator(".token").nth(5).hover()
    assert_shows_lens(inspector.page.get_by_role("tooltip"), [it | {"top": it["top"][:3]} for it in lenses[5]])
    assert_shows_lens(panel, lenses[3])
    assert reply.get_by_label("Colour by").count() == 0 and reply.locator(".notes").count() == 0

    inspector.page.set_viewport_size(PHONE)
    assert inspector.page.locator("#turns").evaluate("view => view.scrollWidth <= view.clientWidth")


def test_markup_in_a_lens_stays_text_and_notes_of_other_shapes_are_only_listed(inspect, server):
    others = [{"step": 0, "guest": 0, "key": key, "value": [None]} for key in ["score", "features", "lens"]]

    def rewrite(route):
        body = re.sub(r'"text":"(?:[^"\\]|\\.)*"', lambda _: f'"text":{json.dumps(MARKUP)}', route.fetch().text())
        body = body.replace('"notes":[', f'"notes":{json.dumps(others)[:-1]},')
        route.fulfill(body=body, content_type="text/event-stream")

    inspector = inspect(server)
    inspector.pick("Controller", "lens")
    inspector.page.route(CHAT, rewrite)
    (reply,) = inspector.send(PROMPT)
    reply.locator(".token").first.focus()
    expect(inspector.page.locator(".lens tbody")).to_contain_text(["<b>bold</b>"] * 2)
    assert inspector.page.locator(".lens :is(img, code b)").count() == 0
    expect(reply.locator(".notes li")).to_have_count(len(others))


def test_the_slider_shows_only_for_a_steer_that_has_a_scale(inspect, server):
    inspector = inspect(server)
    slider = inspector.field("Controller strength")
    expect(slider).to_be_hidden()
    inspector.pick("Controller", "steer")
    expect(slider).to_have_value("1")
    for mode, shows in [("ablate", False), ("add", True), ("clamp", False), ("replace", True)]:
        inspector.pick("Controller", "steer", mode=mode)
        expect(slider).to_be_visible(visible=shows)
    inspector.pick("Controller", "steer", scale=-30)
    expect(slider).to_have_value("-30")
    slider.press("ArrowRight")
    inspector.pick("Controller", "lens")
    expect(slider).to_be_hidden()
    inspector.pick("Controller", "steer")
    assert json.loads(inspector.field("Controller options").input_value()) == {"scale": -29}
    inspector.field("Controller options").fill("{")
    expect(slider).to_be_hidden()
    assert inspector.sent == []


def test_the_slider_replaces_the_last_reply_and_keeps_the_seed_and_the_colouring(inspect, server):
    inspector = inspect(server)
    chain(inspector, ("tripwire", {"threshold": 1}), ("steer", STEER | {"scale": 0}))
    inspector.field("Temperature").fill("1")
    inspector.send("Hello.")
    (reply,) = inspector.send(PROMPT)
    reply.get_by_label("Colour by").select_option(label="probe score")
    before = visible_text(reply)

    slide(inspector, "End", "Controller 2")
    first, again = inspector.sent[1:]
    first["extra"]["controller"][1]["options"]["scale"] = 5
    assert again == first
    expect(inspector.page.locator(".asked")).to_have_text(["Hello.", PROMPT])
    expect(inspector.field("Controller 2 strength")).to_be_focused()
    answer = repeated(server, again)
    assert visible_text(reply) != before
    assert levels(reply) == pytest.approx([*noted(answer["extra"]["trace"], "score")[1:], 0], abs=1e-3)

    inspector.send("Go on.")
    contents = [message["content"] for message in inspector.sent[-1]["messages"]]
    assert contents[2:] == [PROMPT, answer["choices"][0]["message"]["content"], "Go on."]


def test_a_drag_reruns_once_when_it_ends_and_remembers_nothing(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "steer", **STEER)
    inspector.browse("drag")
    inspector.send(PROMPT)
    slider, mouse = inspector.field("Controller strength"), inspector.page.mouse
    slider.hover()
    box = slider.bounding_box()
    mouse.down()
    mouse.move(box["x"], box["y"] + box["height"] / 2, steps=5)
    inspector.page.wait_for_timeout(500)
    assert len(inspector.sent) == 1
    with inspector.page.expect_request(CHAT):
        mouse.up()
    first, again = (request["extra"] for request in inspector.sent)
    assert again["controller"]["options"]["scale"] == -5
    assert first["memory"]["write"] and not again["memory"]["write"]


def test_a_change_cuts_short_a_reply_in_progress_and_new_chat_leaves_nothing_to_rerun(inspect, server):
    inspector = inspect(server)
    inspector.pick("Controller", "steer", **STEER)
    inspector.script_streams()
    inspector.begin(PROMPT)
    inspector.stream("The tide is")
    inspector.page.evaluate("void scripted.end()")
    slide(inspector, "ArrowRight")
    (request,) = inspector.sent
    assert [message["content"] for message in request["messages"]] == [PROMPT]
    assert request["extra"]["controller"]["options"]["scale"] == 1.1
    expect(inspector.page.locator(".turn")).to_have_count(1)

    inspector.press("New chat")
    inspector.field("Controller strength").press("ArrowRight")
    inspector.page.wait_for_timeout(500)
    assert len(inspector.sent) == 1 and inspector.page.locator(".turn").count() == 0
