"""Prints training documents that people wrote, as JSONL, from Debian's packages. It leaves out guard.txt's works."""

import argparse
import gzip
import json
import random
import re
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from corpus import with_codes

PACKAGES = ["r-cran-janeaustenr", "r-cran-tokenizers", "anarchism", "dict-devil", "fortunes", "jargon-text"]
HELD_OUT_TITLE = "Persuasion"
# No source gives more than this, so that none outweighs the novels.
SOURCE_WORDS = 900_000
# The range of a document's length.
WORDS = (300, 1500)


def r_texts(database: Path) -> Iterator[str]:
    """The character vectors of an R package's data, each joined into lines."""
    rest = database.read_bytes()
    while rest:
        # An object is its length and a zlib stream, in R's serialisation.
        stream = zlib.decompressobj()
        data, rest = stream.decompress(rest[4:]), stream.unused_data
        (version,) = struct.unpack_from(">i", data, 2)
        at = 14 if version == 2 else 18 + struct.unpack_from(">i", data, 14)[0]
        lines, count, at = [], struct.unpack_from(">i", data, at + 4)[0], at + 8
        for _ in range(count):
            length = max(0, struct.unpack_from(">i", data, at + 4)[0])
            lines.append(data[at + 8 : at + 8 + length].decode(errors="replace"))
            at += 8 + length
        yield "\n".join(lines)


def sources(usr: Path) -> Iterator[str]:
    """Texts whose paragraphs have blank lines between them."""
    for database in sorted(usr.glob("lib/R/site-library/*/data/Rdata.rdb")):
        yield from (text for text in r_texts(database) if not text.lstrip().startswith(HELD_OUT_TITLE))
    for pattern in ["doc/anarchism/markdown/sec*.gz", "dictd/devil.dict.dz", "doc/jargon-text/jargon.txt.gz"]:
        yield "\n\n".join(gzip.decompress(path.read_bytes()).decode() for path in sorted(usr.glob(f"share/{pattern}")))
    fortunes = [path.with_suffix("").read_text(encoding="utf-8") for path in sorted(usr.glob("share/games/*/*.dat"))]
    yield "\n\n".join(fortunes).replace("\n%\n", "\n\n")


def documents(text: str, generator: random.Random) -> Iterator[str]:
    """Runs of paragraphs, one a line, without the marks of emphasis and quotation."""
    kept: list[str] = []
    words, total, wanted = 0, 0, generator.randint(*WORDS)
    for paragraph in re.split(r"\n\s*\n", re.sub(r"(?m)[_*\r]|^[> ]+", "", text)):
        if total >= SOURCE_WORDS:
            return
        if found := paragraph.split():
            kept.append(" ".join(found))
            words += len(found)
        if words >= wanted:
            yield "\n".join(kept)
            kept, words, total, wanted = [], 0, total + words, generator.randint(*WORDS)


def main() -> None:
    """Downloads the packages to a temporary folder, and installs none."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codes", type=int, choices=range(9), default=0, help="numbers to repeat in each document")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", *PACKAGES], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, folder], check=True)
        for text in sources(Path(folder) / "usr"):
            for document in documents(text, generator):
                print(json.dumps({"text": with_codes(document, args.codes, generator)}))


if __name__ == "__main__":
    main()
