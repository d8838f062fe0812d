"""Each stored type against the `gguf` package's dequantiser, on random bytes, which reach every code and scale."""

import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from support import binary, gguf_files

KINDS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
KINDS += ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"]
ROWS, COLUMNS = 37, 768


def random_rows(kind: Kind) -> np.ndarray:
    """Blocks are drawn at random; those that hold a NaN or a huge value are passed over."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = ROWS * COLUMNS // block_weights
    blocks = np.random.default_rng(kind).integers(0, 256, (4 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        usable = (np.abs(gguf.quants.dequantize(blocks, kind)) < 1e30).all(axis=1)
    return blocks[usable][:count].reshape(ROWS, -1)


def dequantize(tmp_path, rows: np.ndarray, kind: Kind) -> np.ndarray:
    out = gguf.GGUFWriter(tmp_path / "blocks.gguf", "llama")
    out.add_tensor("matrix", rows, raw_dtype=kind)
    gguf_files.finish(out)
    command = [binary().parent / "examples" / "dequantize", tmp_path / "blocks.gguf", "matrix"]
    return np.frombuffer(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout, "<f4")


@pytest.mark.parametrize("name", KINDS)
def test_a_type_dequantises_as_the_gguf_package_does(tmp_path, name):
    rows = random_rows(Kind[name])
    expected = gguf.quants.dequantize(rows, Kind[name]).reshape(-1, 1 if name.endswith(("F32", "F16")) else 32)
    found = dequantize(tmp_path, rows, Kind[name]).reshape(expected.shape)
    # Relative to each group, since a scale and an offset that nearly cancel may be rounded in either order.
    assert (np.abs(found - expected) <= 1e-6 * np.abs(expected).max(axis=1, keepdims=True)).all()


def test_an_mxfp4_block_holds_its_first_half_in_the_low_nibbles(tmp_path):
    block = np.array([[0x80, *range(0x10, 0x20)]], np.uint8)
    magnitudes = [0, 1, 2, 3, 4, 6, 8, 12]
    assert dequantize(tmp_path, block, Kind.MXFP4).tolist() == magnitudes + [-m for m in magnitudes] + [1] * 16
