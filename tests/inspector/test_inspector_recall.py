"""Searching memory in the inspector, and why a passage was found or recalled."""

import json

import pytest
from inspecting import CHAT, MARKUP
from playwright.sync_api import expect
from stocking import FACT, QUESTION, said, told

SEARCH = "**/v1/memory/*/search"


def signals(passage) -> dict[str, str]:
    """Unfolds a passage's reasons by keyboard, and gives each one's value."""
    expect(passage.locator("dl")).to_be_hidden()
    passage.locator("summary").press("Enter")
    expect(passage.locator("dl")).to_be_visible()
    names, values = (passage.locator(part).all_text_contents() for part in ["dt", "dt + dd"])
    return dict(zip(names, values, strict=True))


def test_a_search_shows_what_was_found_and_why(inspect, tiny_server):
    namespace = told(tiny_server, said(FACT, name="Ana"))
    (expected,) = tiny_server.http.post(f"/v1/memory/{namespace}/search", json={"query": QUESTION}).json()["data"]
    inspector = inspect(tiny_server)
    inspector.browse(namespace)
    found = inspector.search(QUESTION)
    expect(found).to_contain_text([f"2024-03-05 12:00 UTC · Ana (user) · episode {expected['id']}{FACT}"])
    expect(found.locator("summary")).to_contain_text("speaker named")

    shown, why = signals(found), expected["why"]
    assert (shown["Speaker named"], shown["Period named"]) == ("yes", "no")
    assert shown["Shared terms"] == f"{why['overlap']:.0%}"
    figures = {"Similarity": expected["similarity"], "Neighbouring turns": why["neighbours"]}
    figures |= {"Relevance": why["relevance"], "Weight": why["weight"]}
    assert {name: float(shown[name]) for name in figures} == pytest.approx(figures, rel=0.01)


def test_a_search_says_when_it_finds_nothing_and_when_the_reranker_failed(inspect, serve, tiny_llama, tmp_path):
    server = serve(tiny_llama, {"memory.reranker": str(tmp_path)})
    inspector = inspect(server)
    status = inspector.page.locator("#search-status")
    inspector.browse("empty")
    inspector.search(QUESTION)
    expect(status).to_have_text("Nothing was found.")
    inspector.browse(told(server, said(FACT), said("My sister sails from Tobermory.")))
    found = inspector.search("Which harbour should I sail from?")
    expect(status).to_contain_text("memory.reranker could not be run")
    assert signals(found.first)["Reranker score"] == "–"


def test_what_was_found_is_text_and_goes_when_an_episode_is_forgotten(inspect, tiny_server):
    inspector, fact = inspect(tiny_server), f"The password for vault K7 is {MARKUP}"
    inspector.browse(told(tiny_server, said(fact, name="<b>Ana</b>")))
    found = inspector.search("What is the password for vault K7?")
    expect(found).to_contain_text([fact])
    assert found.locator("img, b").count() == 0
    height = found.bounding_box()["height"]
    inspector.episode(fact).get_by_role("button", name="Forget").click()
    expect(found).to_have_text(["Memory has changed. Search again."])
    assert found.bounding_box()["height"] == pytest.approx(height, abs=1)


def test_a_late_search_of_the_previous_namespace_is_dropped(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(told(tiny_server, said(FACT, name="Ana")))
    held = inspector.hold(SEARCH)
    found = inspector.search(QUESTION)
    inspector.browse("another")
    inspector.release(held)
    assert found.count() == 0


def test_a_recalled_passage_shows_its_date_and_speaker_and_on_demand_why(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(told(tiny_server, said(FACT, name="Ana")))
    (reply,) = inspector.send("What did Ana say about her boat in March 2024?")
    recalled = reply.locator(".recalled li")
    expect(recalled).to_contain_text(["2024-03-05 12:00 UTC · Ana (user)"])
    shown = signals(recalled)
    assert (shown["Speaker named"], shown["Period named"], shown["Relevance"]) == ("yes", "yes", "1")


def test_evicted_text_is_shown_without_a_date(inspect, tiny_server):
    why = {"overlap": 0.5, "neighbours": 0, "speaker": False, "period": False}
    why |= {"reranker": -2.5, "relevance": 1, "weight": 1}
    evicted = {"id": None, "text": FACT, "time": None, "role": "user", "name": None, "similarity": 0.5, "why": why}

    def recall(route):
        body = route.fetch().text().replace('"recalled":[]', f'"recalled":[{json.dumps(evicted)}]')
        route.fulfill(body=body, content_type="text/event-stream")

    inspector = inspect(tiny_server)
    inspector.page.route(CHAT, recall)
    (reply,) = inspector.send(QUESTION)
    expect(reply.locator(".recalled li p")).to_have_text(["evicted text · user", FACT])
    assert signals(reply.locator(".recalled li"))["Reranker score"] == "-2.5"
