"""What becomes of a turn, and of the message box, when a reply is stopped or fails."""

from inspecting import CHAT
from playwright.sync_api import expect

PROMPT = "Tell me about the tide."
LEFT_OUT = "Left out of the conversation"


def last_sent(inspector) -> list[str]:
    return [message["content"] for message in inspector.sent[-1]["messages"]]


def stop(inspector, turn):
    inspector.press("Stop")
    expect(turn).to_contain_text("stopped")


def test_typing_after_stop_starts_a_new_message(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.hold(CHAT)
    stop(inspector, inspector.begin(PROMPT))
    inspector.page.keyboard.type("Hello.")
    expect(inspector.field("Message")).to_have_value("Hello.")


def test_the_conversation_goes_on_from_the_text_of_a_stopped_reply(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.script_streams()
    turn = inspector.begin(PROMPT)
    inspector.stream("The tide is")
    stop(inspector, turn)
    inspector.page.evaluate("void scripted.end()")
    inspector.send("Go on.")
    assert last_sent(inspector) == [PROMPT, "The tide is", "Go on."]
    expect(turn).not_to_contain_text(LEFT_OUT)


def test_a_turn_stopped_before_any_text_is_marked_as_left_out(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.hold(CHAT)
    turn = inspector.begin(PROMPT)
    stop(inspector, turn)
    expect(turn).to_contain_text(LEFT_OUT)
    inspector.page.unroute_all()
    inspector.send("Hello.")
    assert last_sent(inspector) == ["Hello."]


def test_typing_replaces_a_failed_message_and_is_not_joined_to_it(inspect, tiny_server):
    inspector = inspect(tiny_server)
    inspector.pick("Controller", "loop-breaker", no_such_option=1)
    inspector.send(PROMPT)
    inspector.page.keyboard.type("Hello.")
    expect(inspector.field("Message")).to_have_value("Hello.")


def test_a_prompt_longer_than_the_context_is_explained_and_nothing_typed_is_lost(inspect, serve, tiny_llama):
    inspector = inspect(serve(tiny_llama, {"kv.overflow": "error", "model.context_length": 256}))
    box, long = inspector.field("Message"), "\n".join([PROMPT] * 200)
    (reply,) = inspector.send(long)
    expect(reply.get_by_role("alert")).to_contain_text("The conversation is too long")
    expect(reply.get_by_role("alert")).to_be_in_viewport(ratio=1)
    inspector.press("New chat")
    expect(box).to_have_value(long)

    held = inspector.hold(CHAT)
    turn = inspector.begin(long)
    box.fill("A draft.")
    inspector.release(held)
    expect(turn).to_contain_text(LEFT_OUT)
    expect(box).to_have_value("A draft.")
    inspector.press("Edit message")
    expect(box).to_have_value(f"{long}\n\nA draft.")
