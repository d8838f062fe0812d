"""Split files from llama.cpp's splitter, and version 2."""

import struct
import subprocess

import pytest
from scoring import EXACT, assert_matches, random_prompt

from support import gguf_files, run, tiny
from support.llama_cpp import tool


@pytest.fixture(scope="module")
def source():
    return tiny.llama()


@pytest.fixture
def whole(source, tmp_path):
    return gguf_files.write(source, tmp_path / "whole.gguf")


def split(whole, *options):
    command = [tool("llama-gguf-split"), "--split-max-tensors", "20", *options, whole, whole.with_name("tiny")]
    subprocess.run(command, check=True, capture_output=True)
    parts = sorted(whole.parent.glob("tiny-*.gguf"))
    assert len(parts) >= 3
    return parts


@pytest.mark.parametrize(("options", "named"), [([], 0), ([], -1), (["--no-tensor-first-split"], 0)])
def test_a_split_file_is_served_under_its_stem(serve, source, whole, options, named):
    server = serve(split(whole, *options)[named], EXACT)
    assert server.get("/v1/models")["data"][0]["id"] == "tiny"
    assert_matches(server, source.model, random_prompt(20), generate=4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda parts: parts[2].unlink(), "tiny-00003-of-00003.gguf"),
        (lambda parts: parts[2].write_bytes(parts[1].read_bytes()), "`split.no` should be 2, found 1"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-500]), "truncated"),
    ],
    ids=["missing", "repeated", "cut-short"],
)
def test_a_bad_part_is_named(whole, tmp_path, damage, cause):
    parts = split(whole)
    damage(parts)
    done = run("serve", "--port", 0, "--device", "cpu", "--model", parts[0], "--data", tmp_path / "data", timeout=60)
    assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_version_2_is_read(serve, source, whole):
    whole.write_bytes(b"GGUF" + struct.pack("<I", 2) + whole.read_bytes()[8:])
    assert_matches(serve(whole, EXACT), source.model, random_prompt(20))
