"""gpt-oss's tokenizer, rebuilt from the o200k ranks, against the `openai-harmony` package."""

import hashlib

import pytest

from support import Server, gguf_files, tiny

PUBLISHED_SHA256 = "0614fe83cadab421296e664e1f48f4261fa8fef6e03e63bb75c20f38e37d07d3"
TEXTS = [
    "Hello, world!",
    "1234567",
    "🦀",
    "commentary",
    " ",
    "   leading and trailing   ",
    "tabs\tand\t\tmore",
    "one\ntwo\n\nthree\r\n\r\n  four",
    "I'm sure they'LL say it's DON'T",
    "camelCaseName HTTPServer snake_case_name",
    "3.14159 1,000,000 0x7fffffff 1e-9",
    "path/to//file.txt;\n//comment",
    '{"port": "Oban", "depth": [1.5, null]}',
    'fn main() { println!("{:?}", vec![1, 2]); }',
    "<div class='tide'>&nbsp;</div>",
    "Crème brûlée à l'Île",
    "e\u0301 is not normalised to \u00e9",
    "Größenwahn İstanbul ǅungla",
    "Прилив в шесть сорок",
    "Η παλίρροια ανεβαίνει",
    "满潮是六点四十分。",
    "鰯の群れがカモメから逃げる",
    "밀물은 여섯 시입니다",
    "المد مرتفع ١٢٣٤",
    "ज्वार छह बजे आता है",
    "น้ำขึ้นตอนหกโมง",
    "👩\u200d👩\u200d👧 🇮🇸 👍🏽",
    "no\u00a0break\u2003em\u2028line\ufeff",
    "\x00\x01\x7f controls",
    "a" * 300 + "=" * 100,
]


@pytest.fixture(scope="module", params=["hf-json", "gguf-bpe"])
def server(request, harmony_gpt_oss, tmp_path_factory):
    path = harmony_gpt_oss
    if request.param == "gguf-bpe":
        path = gguf_files.write(tiny.gpt_oss(full_vocabulary=True), tmp_path_factory.mktemp("o200k") / "tiny.gguf")
    with Server(path) as server:
        assert server.get("/health")["tokenizer_kind"] == request.param
        yield server


def test_the_rebuilt_tokenizer_is_the_published_file(harmony_gpt_oss):
    assert hashlib.sha256((harmony_gpt_oss / "tokenizer.json").read_bytes()).hexdigest() == PUBLISHED_SHA256


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_and_ids_convert_both_ways(server, harmony_encoding, text):
    ids = harmony_encoding.encode(text)
    assert server.complete(text, max_tokens=1, return_token_ids=True)["choices"][0]["prompt_token_ids"] == ids
    assert server.complete(ids, max_tokens=0, echo=True)["choices"][0]["text"] == text


def test_special_tokens_are_found_by_name(server):
    health = server.get("/health")
    assert (health["vocab_size"], health["bos_id"], health["eos_id"]) == (201_088, 199_998, 200_002)
    prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
    (choice,) = server.complete(prompt, max_tokens=1, return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == [200006, 1428, 200008, 12194, 200007, 200006, 173781]


@pytest.mark.parametrize(
    ("token", "reason"), [(200002, "stop"), (200012, "stop"), (199999, "stop"), (200007, "length")]
)
def test_the_end_of_a_turn_stops_and_the_end_of_a_message_does_not(server, token, reason):
    assert server.complete("Hi", max_tokens=3, logit_bias={token: 100})["choices"][0]["finish_reason"] == reason
