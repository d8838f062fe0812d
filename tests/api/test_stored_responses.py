"""`store`, `previous_response_id`, and /v1/responses/ID."""

import openai
import pytest
from exchanges import RESPONSES, refusal, user

from support import Server, run
from support.server import eventually

KEYS = [{"key": "first", "tenant": "team"}, {"key": "second", "tenant": "team"}, "stranger"]
SHORT = {"max_output_tokens": 4, "temperature": 0, "model": "any"}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tiny_llama, postgres):
    url = postgres.new_database() if request.param == "postgresql" else None
    with Server(tiny_llama, {"server.api_keys": KEYS, "memory.url": url}, api_key="first") as server:
        yield server


def test_a_response_is_kept_only_if_asked(server):
    for fields in [{}, {"store": False}]:
        made = server.respond("Hello.", max_output_tokens=1, **fields)
        assert made["store"] is False
        assert refusal(server.http.get(f"{RESPONSES}/{made['id']}"), 404)["code"] == "response_not_found"


@pytest.mark.parametrize("stream", [False, True])
def test_carrying_on_is_sending_everything_again_but_the_instructions(server, stream):
    api, items, previous = server.openai.responses, [], None
    for turn, text in enumerate(["Hello.", "And then?", "Why \0 é?"]):
        fields = SHORT | {"instructions": "Be brief." if turn == 0 else None}
        made = api.create(input=text, previous_response_id=previous, store=True, stream=stream, **fields)
        made = list(made)[-1].response if stream else made
        whole = api.create(input=[*items, user(text)], **fields)
        assert (made.output_text, made.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
        assert (made.previous_response_id, api.retrieve(made.id).to_dict()) == (previous, made.to_dict())
        items += [user(text), *(item.to_dict() for item in made.output)]
        previous = made.id


def test_a_response_belongs_to_its_tenant_until_it_is_deleted(server):
    made = server.respond("Hello.", max_output_tokens=1, store=True)["id"]
    stranger, colleague = (server.openai.with_options(api_key=key).responses for key in ["stranger", "second"])
    for call in [stranger.retrieve, stranger.delete]:
        with pytest.raises(openai.NotFoundError):
            call(made)
    with pytest.raises(openai.BadRequestError, match="previous_response_id: no response"):
        stranger.create(input="And?", previous_response_id=made, **SHORT)
    assert colleague.retrieve(made).id == made
    colleague.delete(made)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(made)


def test_an_id_is_only_text(server):
    for id in ["resp_\0", "resp_' OR 1=1 --", "x" * 10_000]:
        error = refusal(server.post(RESPONSES, input="And?", previous_response_id=id))
        assert error["code"] == "previous_response_not_found"


def test_the_operator_can_store_by_default_and_responses_expire(serve, tiny_llama):
    server = serve(tiny_llama, {"server.store_responses": True, "server.response_ttl_s": 1})
    made, unkept = (server.respond("Hello.", max_output_tokens=1, store=store) for store in [None, False])
    assert (made["store"], unkept["store"]) == (True, False)
    eventually(lambda: server.http.get(f"{RESPONSES}/{made['id']}").status_code == 404, "it to expire")


def test_deleting_a_response_or_all_of_an_owner_erases_its_text(serve, tiny_llama):
    def on_disk(word: str) -> bool:
        return any(
            word.encode() in file.read_bytes() for file in server.data_dir.glob("memory.sqlite*") if file.is_file()
        )

    server = serve(tiny_llama)
    first, second = (server.respond(word, max_output_tokens=1, store=True)["id"] for word in ["marmalade", "porridge"])
    server.http.delete(f"{RESPONSES}/{first}").raise_for_status()
    assert (on_disk("marmalade"), on_disk("porridge")) == (False, True)
    assert run("memory", "forget", "--all", "--data", server.data_dir).returncode == 0
    assert not on_disk("porridge") and server.http.get(f"{RESPONSES}/{second}").status_code == 404
