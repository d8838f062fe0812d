"""A long text is tokenised in pieces, and must get the tokens that transformers gives it whole."""

import json
import random

import pytest

from support import Server, tiny, vocabulary

BYTES = 200_000
WORDS = "the tide I'm they'LL Oban 1234567 café e\u0301 naïve HTTPServer it's 3.14 прилив 🦀 ½ x²"


def drawn(parts) -> str:
    return "".join(random.Random(0).choices(parts, k=BYTES)).encode()[:BYTES].decode(errors="ignore")


TEXTS = {
    "prose": drawn([word + gap for word in WORDS.split() for gap in [" ", " ", " ", ", ", ".\n\n"]]),
    "code": drawn(["fn f(x) ", "let y", " = ", "{\n", "};\r\n", "    ", " " * 37, "\n\n\n", "\t", "// a b", "_1 2"]),
    "CJK": drawn(["满潮是", "六点四十分", "鰯の群れが", "カモメから", "逃げる", "。"]),
    "digits": drawn("0123456789"),
    "numbers": drawn("0123456789  "),
    "a long word": "so " + drawn("etaoinshr")[:90_000] + " it goes",
}


def with_metaspace(folder):
    """Rewrites a SentencePiece tokenizer in the form that Mistral's has."""
    file = folder / "tokenizer.json"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": None, "pre_tokenizer": metaspace}))
    return folder


@pytest.fixture(scope="module", params=["byte-level", "o200k", "SentencePiece", "Metaspace"])
def pair(request, tmp_path_factory):
    """A server, and the reference for its tokens."""
    from transformers import PreTrainedTokenizerFast

    if request.param in ["byte-level", "o200k"]:
        folder = request.getfixturevalue("tiny_llama" if request.param == "byte-level" else "harmony_gpt_oss")
    else:
        folder = tiny.around(vocabulary.phi3()).save(tmp_path_factory.mktemp("pieces"))
        folder = with_metaspace(folder) if request.param == "Metaspace" else folder
    # Sliding spares the model all but the ends of a prompt, and the reply still lists the whole.
    with Server(folder, {"model.context_length": 256, "kv.overflow": "slide"}) as server:
        yield server, PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", TEXTS)
def test_a_long_prompt_gets_the_tokens_of_transformers(pair, kind):
    server, reference = pair
    reply = server.complete(TEXTS[kind], max_tokens=1, return_token_ids=True, extra={"hooks": False})
    assert reply["choices"][0]["prompt_token_ids"] == reference.encode(TEXTS[kind])
