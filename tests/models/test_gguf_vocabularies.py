"""Real models' vocabularies, against the ids that llama.cpp's own tests expect of them."""

import json
import subprocess

import pytest
from gguf import GGUFReader

from support import gguf_files, tiny
from support.llama_cpp import tool
from support.paths import TOOLS, required
from support.vocabulary import Vocabulary

SEPARATOR = "\n__ggml_vocab_test__\n"


class Published(Vocabulary):
    """The tokenizer of a GGUF file that has no weights, copied key for key."""

    def __init__(self, path):
        fields = [field for key, field in GGUFReader(path).fields.items() if key.startswith("tokenizer.")]
        self.fields = {field.name: (field.contents(), *field.types) for field in fields}
        tokens = self.fields["tokenizer.ggml.tokens"][0]
        bos, eos = (tokens[self.fields[f"tokenizer.ggml.{role}_token_id"][0]] for role in ["bos", "eos"])
        super().__init__(tokens, specials=[], rows=len(tokens), bos=bos, eos=eos, stops=[], template=None)

    def add_to(self, out):
        for key, typed in self.fields.items():
            out.add_key_value(key, *typed)


@pytest.mark.parametrize(
    ("name", "adds_bos"),
    [("llama-spm", True), ("phi-3", True), ("llama-bpe", True), ("qwen2", False), ("gpt-2", False), ("gemma-4", True)],
)
def test_texts_get_the_ids_that_llama_cpp_expects(serve, tmp_path, name, adds_bos):
    path = required(TOOLS / "llama-convert" / "models" / f"ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40

    vocabulary = Published(path)
    opening = [vocabulary.id(vocabulary.bos)] * adds_bos
    server = serve(gguf_files.write(tiny.around(vocabulary), tmp_path / "tiny.gguf"))
    # An empty prompt is refused.
    expected = {text: opening + [*map(int, line.split())] for text, line in zip(texts, lines, strict=True) if text}
    replies = {text: server.complete(text, max_tokens=1, return_token_ids=True) for text in expected}
    assert {text: reply["choices"][0]["prompt_token_ids"] for text, reply in replies.items()} == expected


def test_dbrx_splits_as_llama_cpp_does_and_adds_no_bos(serve, tmp_path):
    vocabulary = Published(required(TOOLS / "llama-convert" / "models" / "ggml-vocab-llama-bpe.gguf"))
    vocabulary.fields["tokenizer.ggml.pre"] = ("dbrx", *vocabulary.fields["tokenizer.ggml.pre"][1:])
    path = gguf_files.write(tiny.around(vocabulary), tmp_path / "tiny.gguf")
    text = "I'LL pay 1234567 for\n\n  nhiều việc, won't I?"
    command = [tool("llama-tokenize"), "-m", path, "-p", text, "--ids", "--log-disable"]
    expected = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert vocabulary.id(vocabulary.bos) not in expected
    reply = serve(path).complete(text, max_tokens=1, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == expected
