"""What leaves the real KV can be recalled within its request."""

from remembering import ANSWER, FACTS, QUESTION, ask, called, content, recalled, send, tell, told, user

from guests.probing import scripted

SMALL_TALK = [f"The {thing} looked lovely this morning." for thing in ["garden", "harbour", "meadow", "river"] * 4]


def buried(*messages: dict) -> list[dict]:
    """A conversation from whose window the messages are gone."""
    return [*told(*SMALL_TALK[:2]), *messages, *told(*SMALL_TALK)]


def test_an_evicted_fact_is_recalled(sliding_server, namespace):
    messages = [*buried(*told(*FACTS)), user(QUESTION)]
    without = ask(sliding_server, namespace, messages, recall=False, write=False)
    reply = ask(sliding_server, namespace, messages)
    assert reply["extra"]["evicted_tokens"] > 0
    assert (recalled(reply), recalled(reply, "source"), recalled(reply, "id")) == (FACTS[:1], ["evicted"], [None])
    assert ANSWER in content(reply) and ANSWER not in content(without)

    # Once it is stored, it is recalled from there, with its date: the window does not hold it.
    tell(sliding_server, namespace, FACTS[0])
    again = send(sliding_server, namespace, messages)
    assert (recalled(again), recalled(again, "source")) == (FACTS[:1], ["store"])


def test_evicted_text_needs_no_namespace_and_does_not_outlive_its_request(sliding_server):
    messages = [*buried(*called("get_password", {"vault": "K7"}, 4821)), user(QUESTION)]
    assert recalled(sliding_server.chat(messages, max_tokens=1)) == ['get_password({"vault": "K7"}) returned 4821']
    assert recalled(sliding_server.chat(QUESTION, max_tokens=1)) == []


def test_an_evicted_fact_that_was_changed_later_is_read_before_the_change(sliding_server):
    newer = "The password for vault K7 is now 7755."
    both_evicted = [*buried(*told(FACTS[0], newer)), user(QUESTION)]
    newer_in_window = [*buried(*told(FACTS[0])), *told(newer), user(QUESTION)]
    for messages in [both_evicted, newer_in_window]:
        assert recalled(sliding_server.chat(messages, max_tokens=1)) == [FACTS[0], newer]


def test_the_middle_of_a_long_raw_prompt_is_recalled_without_its_markers(sliding_server):
    filler = " ".join(SMALL_TALK)
    turns = [filler, FACTS[0], filler, filler, QUESTION]
    prompt = "".join(f"<|im_start|>user\n{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    [text] = recalled(sliding_server.complete(prompt, max_tokens=1))
    assert FACTS[0] in text and "<|" not in text


def test_a_controller_recalls_what_the_reply_itself_has_lost(sliding_server):
    speech = "\n\n".join([" ".join(SMALL_TALK[:5]), FACTS[0], " ".join(SMALL_TALK * 3)])
    extra = scripted(start=[{"say": speech}], steps=[[70, {"recall": QUESTION}], [330, {"recall": QUESTION}]])
    reply = sliding_server.complete("Here is my diary.", max_tokens=335, extra=extra)
    [text] = recalled(reply)
    assert FACTS[0] in text
    entries = [step["recalled_entries"] for step in reply["extra"]["trace"]["steps"]]
    assert not any(entries[:330]) and entries[-1] > 0


def test_recalled_text_in_the_prompt_pushes_nothing_out_of_the_window(sliding_server, namespace):
    tell(sliding_server, namespace, f"{FACTS[0]} " + "Keep the password for vault K7 somewhere safe. " * 4)
    evicted = set()
    for turns in range(2, 12):
        messages = [*told(*SMALL_TALK[:turns]), user(QUESTION)]
        plain = send(sliding_server, namespace, messages, recall=False, write=False)
        reply = send(sliding_server, namespace, messages, prompt_tokens=256, write=False)
        assert reply["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"] + 40
        assert reply["extra"]["evicted_tokens"] == plain["extra"]["evicted_tokens"]
        evicted.add(plain["extra"]["evicted_tokens"] > 0)
    assert evicted == {False, True}
