"""Tokenizers for generated checkpoints, each able to write itself in both formats."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import sentencepiece
from gguf import GGUFWriter, TokenType

from .paths import TOOLS, required

O200K_FOLDER = TOOLS / "o200k"

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# By llama.cpp's name for each pre-tokenizer.
SPLIT_PATTERNS = {
    "gpt-4o": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "qwen35": rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
}

_HARMONY_NAMES = {0: "startoftext", 1: "endoftext", 4: "return", 5: "constrain", 7: "channel", 8: "start", 9: "end"}
_HARMONY_NAMES |= {10: "message", 14: "call", 20: "endofprompt"}
HARMONY_SPECIALS = [f"<|{_HARMONY_NAMES.get(i, f'reserved_{199_998 + i}')}|>" for i in range(21)]

TEMPLATES = Path(__file__).with_name("templates")


@cache
def o200k_tokens() -> list[bytes]:
    """The ordinary tokens in rank order. Any prefix of them is a BPE vocabulary too."""
    lines = required(O200K_FOLDER / "o200k_base.tiktoken").read_text().splitlines()
    return [base64.b64decode(line.split()[0]) for line in lines]


def _printable_alphabet() -> dict[int, int]:
    """GPT-2's spelling of bytes: visible ones as themselves, the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {byte: 256 + index for index, byte in enumerate(hidden)}


def _merges(tokens: list[str], order: dict[str, float]) -> list[list[str]]:
    """Every cut of a token into two tokens, by the order of the whole, then the left, then the right."""
    merges = []
    for token in tokens:
        cuts = ([token[:at], token[at:]] for at in range(1, len(token)))
        known = (cut for cut in cuts if cut[0] in order and cut[1] in order)
        merges += sorted(known, key=lambda cut: (order[cut[0]], order[cut[1]]))
    return merges


def _added_token(id: int, content: str, rstrip: bool) -> dict:
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False}
    return {"id": id, "content": content, **flags, "special": True}


def _byte_level(add_prefix_space: bool, trim_offsets: bool, use_regex: bool) -> dict:
    return dict(type="ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=trim_offsets, use_regex=use_regex)


@dataclass
class Vocabulary:
    """`tokens` is every known token by id, `specials` included; `rows` is the height of the model's head."""

    tokens: list[str]
    specials: list[str]
    rows: int
    bos: str
    eos: str
    stops: list[str]
    template: str | None

    adds_bos = False
    # The specials that swallow the whitespace after them.
    stripping = ()

    def id(self, token: str) -> int:
        return self.tokens.index(token)

    def _pipeline(self) -> dict:
        """The parts of tokenizer.json from `normalizer` on."""
        raise NotImplementedError

    def _bpe(self, merges: list[list[str]], vocab: list[str], **settings) -> dict:
        model = {"type": "BPE"} | dict.fromkeys(
            ["dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"]
        )
        model |= dict.fromkeys(["fuse_unk", "byte_fallback", "ignore_merges"], False) | settings
        return model | {"vocab": {token: id for id, token in enumerate(vocab)}, "merges": merges}

    def save(self, folder: Path):
        added = [_added_token(self.id(name), name, name in self.stripping) for name in self.specials]
        tokenizer = {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added, **self._pipeline()}
        (folder / "tokenizer.json").write_bytes(json.dumps(tokenizer, indent=2, ensure_ascii=False).encode())
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": self.bos, "eos_token": self.eos}
        config |= {"add_bos_token": self.adds_bos} | ({"chat_template": self.template} if self.template else {})
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        generation = {"bos_token_id": self.id(self.bos), "eos_token_id": [self.id(stop) for stop in self.stops]}
        (folder / "generation_config.json").write_text(json.dumps(generation))

    def _token_type(self, token: str) -> TokenType:
        return TokenType.CONTROL if token in self.specials else TokenType.NORMAL

    def add_to(self, out: GGUFWriter):
        padding = [f"[PAD{id}]" for id in range(len(self.tokens), self.rows)]
        out.add_token_list(self.tokens + padding)
        out.add_token_types([self._token_type(token) for token in self.tokens] + [TokenType.UNUSED] * len(padding))
        out.add_bos_token_id(self.id(self.bos))
        out.add_eos_token_id(self.id(self.eos))
        if self.template:
            out.add_chat_template(self.template)


@dataclass
class ByteLevel(Vocabulary):
    pre: str
    merges: list[list[str]]

    @classmethod
    def of_o200k(cls, count: int, specials: list[str], **fields):
        alphabet = _printable_alphabet()
        tokens = [token.decode("latin-1").translate(alphabet) for token in o200k_tokens()[:count]]
        merges = _merges(tokens, {token: rank for rank, token in enumerate(tokens)})
        return cls(tokens=tokens + specials, specials=specials, merges=merges, **fields)

    def _pipeline(self):
        pattern = {"Regex": SPLIT_PATTERNS[self.pre]}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        return {
            "normalizer": {"type": "NFC"} if self.pre.startswith("qwen") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _byte_level(False, True, False)]},
            "post_processor": _byte_level(True, False, True),
            "decoder": _byte_level(True, True, True),
            "model": self._bpe(self.merges, self.tokens[: -len(self.specials)], ignore_merges="qwen" not in self.pre),
        }

    def add_to(self, out):
        super().add_to(out)
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre(self.pre)
        out.add_token_merges([" ".join(merge) for merge in self.merges])


@dataclass
class SentencePiece(Vocabulary):
    """Laid out as Llama 2's: three specials, 256 byte tokens, then pieces. `trained` is the reference encoder."""

    trained: sentencepiece.SentencePieceProcessor

    adds_bos = True
    # As in Phi-3's own tokenizer.json. GGUF cannot say so, and its readers go by the model's family.
    stripping = ("</s>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>")

    def _pipeline(self):
        count = self.trained.vocab_size()
        pieces = self.tokens[3 + 256 : count]
        merges = _merges(pieces, {piece: rank for rank, piece in enumerate(pieces)})
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        bos = {"SpecialToken": {"id": self.bos, "type_id": 0}}
        hide_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        show_spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        decoders = [show_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
        return {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, hide_spaces]},
            "pre_tokenizer": None,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, first],
                "pair": [bos, first, bos, second],
                "special_tokens": {self.bos: {"id": self.bos, "ids": [self.id(self.bos)], "tokens": [self.bos]}},
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._bpe(merges, self.tokens[:count], unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        }

    def _token_type(self, token):
        if token == "<unk>":
            return TokenType.UNKNOWN
        return TokenType.BYTE if token.startswith("<0x") else super()._token_type(token)

    def add_to(self, out):
        super().add_to(out)
        out.add_tokenizer_model("llama")
        out.add_tokenizer_pre("default")
        scores = [self.trained.get_score(id) for id in range(self.trained.vocab_size())]
        out.add_token_scores(scores + [-1000.0] * (self.rows - len(scores)))
        out.add_add_bos_token(True)


@dataclass
class Unspaced(Vocabulary):
    """The pieces of `source`, without the space that it adds to a text. Only llama.cpp writes it as GGUF."""

    source: SentencePiece

    adds_bos = True

    def _pipeline(self):
        pipeline = self.source._pipeline()
        pipeline["normalizer"] = pipeline["normalizer"]["normalizers"][1]
        del pipeline["decoder"]["decoders"][-1]
        return pipeline


@cache
def harmony(full: bool = False) -> ByteLevel:
    """o200k_harmony, or its first thousand tokens and its specials. Both leave rows that have no token."""
    count, rows = (199_998, 201_088) if full else (1000, 1056)
    stops = ["<|return|>", "<|endoftext|>", "<|call|>"]
    fields = dict(rows=rows, bos="<|startoftext|>", eos="<|return|>", stops=stops, template=None, pre="gpt-4o")
    return ByteLevel.of_o200k(count, HARMONY_SPECIALS, **fields)


@cache
def chatml(template: str = "chatml", pre: str = "qwen2") -> ByteLevel:
    """A thousand byte-level tokens, split as `pre` splits, with a template from `templates/`."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    fields = dict(rows=1024, bos="<|endoftext|>", eos="<|im_end|>", stops=["<|im_end|>", "<|endoftext|>"], pre=pre)
    return ByteLevel.of_o200k(1000, specials, template=(TEMPLATES / f"{template}.jinja").read_text(), **fields)


@cache
def phi3() -> SentencePiece:
    """A SentencePiece model trained on o200k's commonest English words, with Phi-3's markers."""
    words = [token.decode() for token in o200k_tokens()[256:6000] if token.isascii() and token.strip().isalpha()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(words[at : at + 20]) + "." for at in range(0, len(words), 20)),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    markers = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
    return SentencePiece(
        tokens=[trained.id_to_piece(id) for id in range(trained.vocab_size())] + markers,
        specials=["<unk>", "<s>", "</s>", *markers],
        rows=832,
        bos="<s>",
        eos="<|endoftext|>",
        stops=["<|endoftext|>", "<|end|>"],
        template=(TEMPLATES / "phi3.jinja").read_text(),
        trained=trained,
    )


@cache
def gemma4() -> Unspaced:
    """Gemma 4's kind of tokenizer and its markers of turns. No setting names the one that ends a turn."""
    source, markers = phi3(), ["<|turn>", "<turn|>", "<|tool_response>"]
    tokens = source.tokens[: source.trained.vocab_size()] + markers
    fields = dict(rows=len(tokens), bos="<s>", eos="</s>", stops=["</s>"], source=source)
    return Unspaced(tokens, [*tokens[:3], *markers], template=(TEMPLATES / "turns.jinja").read_text(), **fields)
