"""JSONL as people save it, given to `train` and `memory import`: the same result, or the line and the cause."""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass
from subprocess import CompletedProcess

import pytest

from support import run

TEXTS = ["The ferry leaves at dawn.", "Zoë is at the café.", "Port 5433\u2028is open."]


@dataclass
class Reader:
    """`read` runs a command on a file's bytes, and gives the process and, if it succeeded, what it made."""

    records: list[dict]
    read: Callable[[bytes], tuple[CompletedProcess, object]]

    def lines(self, **options) -> list[str]:
        return [json.dumps(record, **{"ensure_ascii": False} | options) for record in self.records]


@pytest.fixture(scope="module")
def train(tiny_llama, tmp_path_factory) -> Reader:
    def read(content):
        folder = tmp_path_factory.mktemp("train")
        (folder / "in.jsonl").write_bytes(content)
        flags = ["--model", tiny_llama, "--device", "cpu", "--set", "model.threads=1", "--data", folder, "--steps", 1]
        process = run("train", *flags, "--conversations", folder / "in.jsonl", "--out", folder / "out.safetensors")
        if process.returncode:
            assert not (folder / "out.safetensors").exists()
            return process, None
        log = json.loads((folder / "out.log.json").read_text())
        return process, (log["examples"], log["steps"])

    turns = [[{"role": "user", "content": "Any news?"}, {"role": "assistant", "content": text}] for text in TEXTS]
    return Reader([{"messages": messages} for messages in turns], read)


@pytest.fixture(scope="module")
def memory_import(tmp_path_factory) -> Reader:
    def read(content):
        folder = tmp_path_factory.mktemp("import")
        (folder / "in.jsonl").write_bytes(content)
        flags = ["--namespace", "notes", "--data", folder]
        process = run("memory", "import", folder / "in.jsonl", *flags)
        return process, run("memory", "export", *flags).stdout or None

    return Reader([{"time": 1_700_000_000, "outcome": text} for text in TEXTS], read)


@pytest.fixture(scope="module", params=["train", "memory_import"])
def reader(request) -> Reader:
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def clean(reader):
    process, result = reader.read("".join(f"{line}\n" for line in reader.lines()).encode())
    assert result, process.stderr
    return result


def saved(lines: list[str], end="\n", encoding="utf-8") -> bytes:
    return end.join(lines).encode(encoding, errors="replace")


HARMLESS = {
    "bom-crlf": lambda reader: codecs.BOM_UTF8 + saved([*reader.lines(), ""], "\r\n"),
    "blank-lines": lambda reader: saved(["", *reader.lines(), ""], "\n \t\r\n"),
    "tabs": lambda reader: saved([f"\t{line}\t" for line in reader.lines(separators=(",\t", ":\t"))]),
    "escapes-key-order": lambda reader: saved(reader.lines(ensure_ascii=True, sort_keys=True)),
    "array": lambda reader: json.dumps(reader.records).encode(),
    "indented-array": lambda reader: codecs.BOM_UTF8 + saved(json.dumps(reader.records, indent=2).split("\n"), "\r\n"),
}
# Each with the line that is at fault, and a word of the cause.
REFUSED = {
    "utf-16": (lambda reader: saved(reader.lines(), encoding="utf-16"), 1, "utf-8"),
    "cp1252": (lambda reader: saved(reader.lines(), encoding="cp1252"), 2, "utf-8"),
    "cut-short": (lambda reader: saved(reader.lines())[:-8], 3, "eof"),
    "trailing-comma": (lambda reader: saved(reader.lines())[:-1] + b",}", 3, "trailing comma"),
    "code-fence": (lambda reader: saved(["```json", *reader.lines(), "```"]), 1, "json"),
    "array-cut-short": (lambda reader: b"[" + saved(reader.lines(), ",\n"), 3, "eof"),
    "array-with-a-number": (lambda reader: b"[" + saved([*reader.lines(), "7]"], ",\n"), 4, "object"),
}


@pytest.mark.parametrize("form", HARMLESS)
def test_a_harmless_difference_gives_the_same_result(reader, clean, form):
    process, result = reader.read(HARMLESS[form](reader))
    assert result == clean, process.stderr


def test_half_an_emoji_is_a_replacement_character(reader):
    content = saved(reader.lines())
    (process, cut), (_, mended) = (reader.read(content.replace(b"dawn", half)) for half in [rb"\ud83d", rb"\ufffd"])
    assert cut and cut == mended, process.stderr


def test_a_missing_line_gives_another_result(reader, clean):
    assert reader.read(saved(reader.lines()[:-1]))[1] not in (clean, None)


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal_names_the_line_and_the_cause_and_leaves_nothing(reader, form):
    write, line, cause = REFUSED[form]
    process, result = reader.read(write(reader))
    assert (process.returncode, result) == (1, None)
    assert cause in process.stderr.partition(f"line {line}: ")[2].lower(), process.stderr
