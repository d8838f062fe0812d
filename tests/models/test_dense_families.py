"""Tiny random Llama, Qwen2 and Phi-3 checkpoints against transformers, from both formats."""

import pytest
from gguf import GGMLQuantizationType as Kind
from scoring import EXACT, assert_close, assert_matches, random_prompt
from tokenizers import Tokenizer

from support import Server, gguf_files, tiny

TEXTS = ["The station is over there.", "  two spaces,\ta tab\n\nand lines ", "In 2048, 3.14159%", "Naïve 鰯 🦀", "I'LL"]
KINDS = {"llama": "gguf-bpe", "qwen2": "gguf-bpe", "phi3": "gguf-spm"}


class Checkpoint:
    def __init__(self, family, stored, folder):
        source = getattr(tiny, family)()
        self.folder, self.model = source.save(folder / "hf"), source.model
        if stored == "safetensors":
            self.path, self.tokenizer_kind = self.folder, "hf-json"
        else:
            self.path, self.tokenizer_kind = gguf_files.write(source, folder / "tiny.gguf", Kind.BF16), KINDS[family]


@pytest.fixture(scope="module", params=[f"{family}-{stored}" for family in KINDS for stored in ["safetensors", "gguf"]])
def checkpoint(request, tmp_path_factory):
    return Checkpoint(*request.param.split("-"), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def exact_server(checkpoint):
    with Server(checkpoint.path, EXACT | {"server.max_step_tokens": 100}) as server:
        yield server


def test_prefill_and_decode_match(exact_server, checkpoint):
    assert_matches(exact_server, checkpoint.model, random_prompt(310), generate=40)


def test_the_default_precision_stays_close(serve, checkpoint):
    assert_close(serve(checkpoint.path), checkpoint.model, random_prompt(200), generate=40)


def test_text_is_split_as_the_tokenizers_library_splits_it(exact_server, checkpoint):
    assert exact_server.get("/health")["tokenizer_kind"] == checkpoint.tokenizer_kind
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    for text in TEXTS:
        (choice,) = exact_server.complete(text, max_tokens=1, return_token_ids=True)["choices"]
        assert choice["prompt_token_ids"] == tokenizer.encode(text).ids, text


def test_the_generated_sentencepiece_tokenizer_agrees_with_sentencepiece(tmp_path):
    source = tiny.phi3()
    tokenizer = Tokenizer.from_file(str(source.save(tmp_path) / "tokenizer.json"))
    for text in TEXTS:
        assert tokenizer.encode(text).ids == source.vocabulary.trained.encode(text, add_bos=True)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.MXFP4], ids=lambda kind: kind.name)
def test_a_dense_model_may_be_stored_in_any_type(serve, tmp_path, kind):
    source = tiny.qwen2()
    path = gguf_files.write(source, tmp_path / "tiny.gguf", kind)
    model = gguf_files.load_into(source.model, path)
    assert_matches(serve(path, EXACT), model, random_prompt(40), generate=8)
    assert_close(serve(path), model, random_prompt(100), generate=20)


def test_phi3_ends_a_turn_on_a_marker_that_its_file_does_not_name_as_eos(serve, tmp_path):
    source = tiny.phi3()
    server = serve(gguf_files.write(source, tmp_path / "tiny.gguf"))
    reply = server.chat("Hello.", max_tokens=9, logit_bias={source.vocabulary.id("<|end|>"): 100})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)
