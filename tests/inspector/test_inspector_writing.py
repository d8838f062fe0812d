"""Adding and correcting episodes in the inspector."""

import time
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from inspecting import MARKUP
from playwright.sync_api import expect
from stocking import FACT, answered, listed, said, told

NEW_FACT = "I keep my boat in Mull."


def open_adding(inspector):
    inspector.page.get_by_text("Add a message").press("Enter")
    return inspector.page.get_by_role("form", name="Add a message")


def open_editor(inspector, text: str):
    inspector.episode(text).get_by_role("button", name="Correct").press("Enter")
    return inspector.page.get_by_role("form", name="Correction")


def test_a_message_is_added_with_its_role_name_and_time(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), uuid4().hex
    inspector.browse(namespace)
    form = open_adding(inspector)
    form.get_by_label("Role").select_option("assistant")
    form.get_by_label("Name").fill("Skipper")
    form.get_by_label("Text").fill(MARKUP)
    form.get_by_label("Time").fill("2023-07-01T09:30")
    inspector.press("Add")
    expect(inspector.episode(MARKUP)).to_contain_text("2023-07-01 09:30 UTC · Skipper (assistant)")
    expect(form.get_by_role("status")).to_have_text(f"Added 1 episode to {namespace}.")
    expect(form.get_by_label("Text")).to_have_value("")
    expect(inspector.picker("Your namespaces")).to_have_value(namespace)
    assert listed(tiny_server, namespace)[0]["time"] == datetime(2023, 7, 1, 9, 30, tzinfo=UTC).timestamp()


def test_text_alone_is_added_once_as_the_users_and_dated_now(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), uuid4().hex
    inspector.browse(namespace)
    expect(inspector.page.locator("#memory-status")).to_contain_text("0 episodes")
    box = open_adding(inspector).get_by_label("Text")
    box.fill(FACT)
    held = inspector.hold(f"**/v1/memory/{namespace}")
    box.press("Enter")
    box.press("Enter")
    inspector.release(held)
    (episode,) = listed(tiny_server, namespace)
    assert (len(held), episode["role"], episode["name"], episode["outcome"]) == (1, "user", None, FACT)
    assert episode["time"] == pytest.approx(time.time(), abs=600)


def test_a_refused_message_is_explained_and_kept(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse("no spaces")
    form = open_adding(inspector)
    form.get_by_label("Text").fill(FACT)
    inspector.press("Add")
    expect(form.get_by_role("status")).to_contain_text("namespace:")
    expect(form.get_by_label("Text")).to_have_value(FACT)


def test_an_episode_is_corrected_by_keyboard_and_its_reply_goes(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), answered(tiny_server)
    _, before = listed(tiny_server, namespace)
    inspector.browse(namespace)
    box = open_editor(inspector, FACT).get_by_role("textbox", name="Text")
    expect(box).to_be_focused()
    expect(box).to_have_value(FACT)
    box.fill(NEW_FACT)
    box.press("Enter")
    expect(inspector.episode(NEW_FACT)).to_contain_text("Corrected. 1 reply went with the old version.")
    expect(inspector.episode(NEW_FACT).get_by_role("button", name="Correct")).to_be_focused()
    expect(inspector.episode("is forgotten")).to_have_count(1)
    assert listed(tiny_server, namespace) == [before | {"outcome": NEW_FACT}]


def test_correcting_only_the_time_keeps_the_reply(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), answered(tiny_server)
    inspector.browse(namespace)
    open_editor(inspector, FACT).get_by_label("Time").fill("2024-03-04T08:00")
    inspector.press("Save")
    expect(inspector.episode(FACT)).to_contain_text("2024-03-04 08:00 UTC")
    expect(inspector.episode(FACT)).to_contain_text("No replies went")
    assert len(listed(tiny_server, namespace)) == 2


def test_the_question_kept_with_a_brief_answer_can_be_corrected(inspect, tiny_server):
    namespace = told(tiny_server, said("From which port?", "assistant"), said("Oban"))
    inspector = inspect(tiny_server)
    inspector.browse(namespace)
    open_editor(inspector, "Oban").get_by_label("Goal").fill("To which port?")
    inspector.press("Save")
    expect(inspector.episode("Corrected")).to_contain_text("To which port?\nOban")


def test_a_draft_correction_outlasts_a_refresh_and_escape_drops_it(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), told(tiny_server, said(FACT))
    inspector.browse(namespace)
    box = open_editor(inspector, FACT).get_by_role("textbox", name="Text")
    box.fill(NEW_FACT)
    told(tiny_server, said("The tide turns at six."), namespace=namespace)
    inspector.press("Refresh")
    expect(inspector.page.locator("#episodes li")).to_contain_text(["The tide", FACT])
    expect(box).to_have_value(NEW_FACT)
    box.press("Escape")
    expect(inspector.episode(FACT).get_by_role("button", name="Correct")).to_be_focused()
    assert listed(tiny_server, namespace)[-1]["outcome"] == FACT


def test_a_refused_correction_is_explained_and_kept(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.browse(told(tiny_server, said(FACT)))
    box = open_editor(inspector, FACT).get_by_role("textbox", name="Text")
    box.fill("  ")
    inspector.press("Save")
    expect(inspector.episode(FACT).get_by_role("status")).to_contain_text("Correcting failed")
    expect(box).to_have_value("  ")


def test_correcting_what_another_client_forgot_marks_it_as_forgotten(inspect, tiny_server):
    inspector, namespace = inspect(tiny_server), told(tiny_server, said(FACT))
    inspector.browse(namespace)
    open_editor(inspector, FACT).get_by_role("textbox", name="Text").fill(NEW_FACT)
    tiny_server.http.delete(f"/v1/memory/{namespace}").raise_for_status()
    inspector.press("Save")
    expect(inspector.episode("is forgotten")).to_have_count(1)
