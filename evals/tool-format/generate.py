"""Writes the conversations of the tool-format task: train.jsonl, tuning.jsonl and held_out.jsonl."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = "Answer only with a call to the tool, written as << tool | parameter = value >>."

Message = dict[str, str]

# Each list is dealt out among the splits, so no item is in two.
VERBS = """get find check list show send book cancel update create delete open close print save load
fetch track review export archive confirm approve reject schedule renew verify share copy submit
download upload refresh prepare publish inspect restore register reserve search"""
NOUNS = """weather ticket invoice report order flight hotel meeting message photo receipt contract
budget route recipe profile account parcel balance license permit survey forecast booking playlist
calendar document summary payment address subscription warranty agenda menu map record badge
reminder voucher passport"""
PHRASINGS = """Please {verb} the {noun} for {value}.
Can you {verb} the {noun} for {value}?
I need to {verb} a {noun} for {value}.
For {value}, {verb} the {noun}.
Would you {verb} my {noun} for {value}, please?
Help me {verb} the {noun} for {value} today.
I want to {verb} the {noun} of {value}.
Go and {verb} a {noun} for {value} now.
It is about {value}: {verb} the {noun}.
Could you quickly {verb} that {noun} for {value}?
We should {verb} the latest {noun} for {value}.
Use {value} to {verb} the {noun}.
Time to {verb} our {noun} for {value}!
Kindly {verb} one {noun} for {value} when you can.
With {value} in mind, {verb} this {noun}.
My manager asked me to {verb} the {noun} for {value}.
Let us {verb} the new {noun} for {value}.
Try to {verb} the {noun} for {value} again.
Regarding {value}, I would like to {verb} a {noun}.
Do not forget to {verb} the {noun} for {value}.""".splitlines()
PLACES = """Paris, Lisbon, Tokyo, Cairo, Oslo, Lima, Denver, Dublin, Nairobi, Madrid, New York, Seoul,
Vienna, Hong Kong, Boston, Mumbai, Prague, Sydney, Cape Town, Toronto, Athens, Berlin, San Diego,
Warsaw, Manila, Geneva, Buenos Aires, Helsinki, Chicago, Jakarta"""
PEOPLE = """Alice, Omar, Priya, Chen, Maria, Tom, Fatima, Ivan, Grace, Kenji, Anna Berg, Lucas, Nadia,
Sam Cole, Elena, David, Aisha, Marco, Nina Park, Hugo, Sofia, Peter, Leo Grant, Clara, Ahmed, Julia,
Rosa Diaz, Victor, Hannah, Mateo"""
TIMES = """Monday, March, Friday, June, Sunday, October, Tuesday, April, January, Saturday, August,
Thursday, May, December, July, Wednesday, February, September, November, Easter"""
# Each kind of argument: its parameter's possible names, and its values.
KINDS = [
    ("city place town location region site area destination office venue", PLACES.split(",")),
    ("name person user customer owner client guest member author contact", PEOPLE.split(",")),
    ("date period time when deadline start due until term moment", TIMES.split(",")),
    ("id number code key reference index serial item entry batch", [str(100 + 37 * n % 900) for n in range(100)]),
]


@dataclass(frozen=True)
class Split:
    """A file, and the words that only it may use."""

    name: str
    size: int
    # Of each ten items in a list, those with these indices.
    share: tuple[int, ...]

    def pick(self, generator: random.Random, items: list[str]) -> str:
        """One of this split's items."""
        return generator.choice([item.strip() for index, item in enumerate(items) if index % 10 in self.share])


TRAIN = Split("train", 256, (0, 1, 3, 4, 6, 7))
TUNING = Split("tuning", 100, (2, 8))
HELD_OUT = Split("held_out", 200, (5, 9))


def conversation(split: Split, generator: random.Random) -> list[Message]:
    """The instruction, a request, and the call that answers it."""
    verb, noun = split.pick(generator, VERBS.split()), split.pick(generator, NOUNS.split())
    parameters, values = generator.choice(KINDS)
    parameter, value = split.pick(generator, parameters.split()), split.pick(generator, values)
    request = split.pick(generator, PHRASINGS).format(verb=verb, noun=noun, value=value)
    return [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": f"Tool: {verb}_{noun}\nParameter: {parameter}\n{request}"},
        {"role": "assistant", "content": f"<< {verb}_{noun} | {parameter} = {value} >>"},
    ]


def conversations(split: Split, seed: int) -> list[list[Message]]:
    """A split's conversations, all different."""
    generator = random.Random(f"{split.name} {seed}")
    found: dict[str, list[Message]] = {}
    while len(found) < split.size:
        messages = conversation(split, generator)
        found[messages[1]["content"]] = messages
    return list(found.values())


def main() -> None:
    """Writes the three files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for split in (TRAIN, TUNING, HELD_OUT):
        lines = [json.dumps({"messages": messages}) + "\n" for messages in conversations(split, args.seed)]
        (args.folder / f"{split.name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
