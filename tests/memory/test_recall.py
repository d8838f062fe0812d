"""What one request stores, a later one can answer from. The model is the real SmolLM2."""

import pytest
from remembering import ANSWER, FACTS, QUESTION, ask, called, content, episodes, recalled, send, tell, told, user


@pytest.fixture(scope="module")
def stocked(smollm2_server) -> str:
    """A namespace that holds `FACTS`. No test adds to it."""
    tell(smollm2_server, "stocked", *FACTS)
    return "stocked"


def test_a_fact_from_an_earlier_request_is_answered_at_no_cost_in_prompt_tokens(smollm2_server, stocked):
    without, reply = smollm2_server.chat(QUESTION, max_tokens=24), ask(smollm2_server, stocked, write=False)
    assert ANSWER in content(reply) and ANSWER not in content(without)
    assert reply["usage"]["prompt_tokens"] == without["usage"]["prompt_tokens"]
    assert (recalled(reply), recalled(reply, "source")) == (FACTS[:1], ["store"])
    assert recalled(reply, "id") == [episodes(smollm2_server, stocked)[0]["id"]]


def test_recalled_text_does_not_reach_a_later_request_through_the_prefix_cache(smollm2_server, stocked):
    question = f"{QUESTION} Tell me as soon as you can, because the others are waiting outside in the rain."
    assert recalled(ask(smollm2_server, stocked, question, write=False)) == FACTS[:1]
    assert ANSWER not in content(smollm2_server.chat(question, max_tokens=24))


def test_prompt_tokens_puts_the_same_episode_into_the_prompt_instead(smollm2_server, stocked):
    latent = ask(smollm2_server, stocked, write=False)
    as_text = ask(smollm2_server, stocked, prompt_tokens=200, extra={"trace": True}, write=False)
    assert recalled(as_text) == recalled(latent) and ANSWER in content(as_text)
    assert 0 < as_text["usage"]["prompt_tokens"] - latent["usage"]["prompt_tokens"] <= 200
    assert {step["recalled_entries"] for step in as_text["extra"]["trace"]["steps"]} == {0}


def test_prompt_tokens_is_a_limit(smollm2_server, stocked):
    plain = smollm2_server.chat(QUESTION, max_tokens=1)["usage"]["prompt_tokens"]
    for limit in [10, 25]:
        reply = send(smollm2_server, stocked, QUESTION, prompt_tokens=limit, write=False)
        assert 0 < reply["usage"]["prompt_tokens"] - plain <= limit


def test_nothing_is_recalled_that_is_unrelated_or_already_in_the_prompt(smollm2_server, stocked):
    assert recalled(send(smollm2_server, stocked, "Why do glaciers move?", write=False)) == []
    assert FACTS[0] not in recalled(send(smollm2_server, stocked, [*told(FACTS[0]), user(QUESTION)], write=False))
    assert recalled(send(smollm2_server, stocked, QUESTION, recall=False, write=False)) == []


def test_every_choice_recalls_and_the_reply_lists_it_once(smollm2_server, stocked):
    reply = smollm2_server.chat(QUESTION, n=2, max_tokens=24, extra={"memory": {"namespace": stocked, "write": False}})
    assert all(ANSWER in choice["message"]["content"] for choice in reply["choices"])
    assert recalled(reply) == FACTS[:1]


def test_a_raw_prompt_recalls_too(smollm2_server, stocked):
    extra = {"memory": {"namespace": stocked, "write": False}}
    reply = smollm2_server.complete(f"Question: {QUESTION}\nAnswer:", max_tokens=24, extra=extra)
    assert ANSWER in reply["choices"][0]["text"]


def test_a_newer_fact_is_read_last_and_wins(smollm2_server, namespace):
    newer = "The password for vault K7 is now 7755."
    tell(smollm2_server, namespace, *FACTS[:2], newer)
    reply = ask(smollm2_server, namespace)
    assert recalled(reply) == [FACTS[0], newer] and "7755" in content(reply)
    assert recalled(send(smollm2_server, namespace, "What is the password for vault M2?")) == [FACTS[1]]


def test_follow_up_recalls_the_second_fact_once_the_reply_names_its_subject(smollm2_server, namespace):
    facts = ["My manager is Marta.", "Marta drives a green van.", "Hugo drives a red car."]
    tell(smollm2_server, namespace, *facts)
    assert recalled(ask(smollm2_server, namespace, "Who is my manager?", write=False)) == facts[:1]
    reply = ask(smollm2_server, namespace, "Who is my manager?", extra={"controller": "follow-up"})
    assert recalled(reply) == facts[:2]


def test_recall_goes_on_with_a_warning_if_the_reranker_cannot_be_loaded(serve, tiny_llama, tmp_path):
    server = serve(tiny_llama, {"memory.reranker": str(tmp_path)})
    tell(server, "notes", *FACTS)
    reply = send(server, "notes", "Remind me of the parrot's name.")
    assert recalled(reply) == [FACTS[2]] and "config.json" in server.logs()
    assert [warning["code"] for warning in reply["extra"]["warnings"]] == ["reranker_unavailable"]


def test_the_reranker_can_be_switched_off(serve, tiny_llama):
    server = serve(tiny_llama, config={"memory": {"reranker": "none"}})
    tell(server, "notes", *FACTS)
    extra = send(server, "notes", "Remind me of the parrot's name.")["extra"]
    assert [hit["why"]["reranker"] for hit in extra["recalled"]] == [None] and "warnings" not in extra


def test_a_tool_result_is_recalled_with_its_call(smollm2_server, namespace):
    for service, port in [("atlas", 7141), ("cedar", 5290)]:
        send(smollm2_server, namespace, [user("Is it up?"), *called("get_port", {"service": service}, port)])
    reply = ask(smollm2_server, namespace, "Which port does the atlas service use?")
    assert recalled(reply) == ['get_port({"service": "atlas"}) returned 7141']
    assert "7141" in content(reply)


def test_an_agent_loop_recalls_what_its_latest_result_refers_to(tiny_server, namespace):
    for account, pin in [("AC-204", 1180), ("AC-731", 6402), ("AC-955", 3377)]:
        send(tiny_server, namespace, [user("Ready?"), *called("get_account", {"id": account}, {"pin": pin})])
    loop = [user("Can you refund my latest order?"), *called("latest_order", {}, {"account": "AC-731"})]
    assert recalled(send(tiny_server, namespace, loop)) == ['get_account({"id": "AC-731"}) returned {"pin": 6402}']
