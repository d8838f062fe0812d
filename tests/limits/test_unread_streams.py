"""Clients that never read their streams do not keep their places in the batch."""

from contextlib import ExitStack

from straining import assert_serves, load, unread, wait_for

from api.exchanges import COMPLETIONS

# The largest chunks fill the sockets' buffers soonest, and a short window keeps each token cheap.
BULKY = {"prompt": "Once", "stream": True, "max_tokens": 130_000, "ignore_eos": True, "logprobs": 20}
BULKY |= {"return_tokens_as_token_ids": True, "extra": {"hooks": False}}
CHEAP = {"kv.overflow": "slide", "kv.window": 128, "kv.keep_first": 32}
# A sequence ends anyway once its client is this many tokens behind.
MAX_BACKLOG = 8192


def test_unread_streams_give_up_their_places_at_the_timeout(serve_capped, tiny_qwen2):
    server = serve_capped(tiny_qwen2, CHEAP | {"server.request_timeout_s": 6})
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(unread(server, COMPLETIONS, **BULKY, n=16))
        wait_for(server, running=64)
        wait_for(server, running=0, pages_used=0)
        assert load(server)["generated_tokens"] < 64 * MAX_BACKLOG
        assert_serves(server)


def test_a_stream_that_is_not_read_ends_at_the_send_timeout(serve_capped, tiny_qwen2):
    server = serve_capped(tiny_qwen2, CHEAP | {"server.send_timeout_s": 0.5})
    with unread(server, COMPLETIONS, **BULKY, n=16):
        wait_for(server, running=16)
        wait_for(server, running=0, pages_used=0)
        assert load(server)["generated_tokens"] < 16 * MAX_BACKLOG
    assert 'ws_host_generations_total{outcome="cancelled"} 1' in server.http.get("/metrics").text
