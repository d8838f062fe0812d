"""Has a teacher write the text that its student is distilled on: train.jsonl and held_out.jsonl."""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
from local_server import BINARY, call, serving

# Requests between two looks at the token count. They are fixed, so that a seed decides where a file ends.
HELD_OUT_ROUND = 32
ROUND = 128
DOCUMENT_ROUND = 512
DOCUMENT_TOKENS = 1024
PROSE = Path(__file__).resolve().parent.parent / "data/anchor.txt"

TOPICS = """the ocean, volcanoes, gardening, ancient Rome, learning a language, bread, bicycles, the moon,
honeybees, libraries, sleep, electricity, chess, rivers, saving money, photography, trains, winter, friendship,
computers, coffee, forests, music, vaccines, maps, the desert, football, painting, elections, dogs, bridges,
recycling, the internet, cooking rice, mountains, running, dinosaurs, newspapers, the weather, farming,
job interviews, gravity, museums, whales, moving house, tea, robots, the Middle Ages, poetry, fractions, camping,
airports, the human heart, cinema, solar power, cats, small businesses, islands, clocks, exams, birds, swimming,
ancient Egypt, passwords, cheese, the stars, city parks, teamwork, earthquakes, the piano"""
TASKS = """Explain {topic} {manner}.
Write a short story about {topic}, {manner}.
What should I know about {topic}? Answer {manner}.
Give me three tips on {topic}, {manner}.
Write a letter to a friend about {topic}, {manner}.
Why do people care about {topic}? Tell me {manner}.
Describe the history of {topic} {manner}.
List some good and bad sides of {topic}, {manner}.
Write a dialogue between two people about {topic}, {manner}.
What is a common mistake about {topic}? Reply {manner}.
Write a news report on {topic}, {manner}.
How might {topic} change in the future? Say it {manner}.
Plan a lesson on {topic}, {manner}.
I am curious about {topic}. Where do I start? Put it {manner}.
Write a diary entry that mentions {topic}, {manner}.
Compare {topic} with something else, {manner}.""".splitlines()
MANNERS = """in simple words, for a child, for an expert, in one paragraph, step by step, with an example,
in a friendly tone, in a formal tone, briefly, in detail"""
BEGINNINGS = [
    'Chapter {number}\n\nIt was late when they began to talk about {topic}. "',
    "A novel, chapter {number}\n\nShe had never cared for {topic}, and",
    "From a story of 18{number}:\n\nThe old man, who knew all about {topic},",
    "An encyclopedia article on {topic}\n\n",
    "The latest news about {topic}\n\n",
    "Lesson {number}: {topic}\n\n",
]


@dataclass(frozen=True)
class Request:
    """A question or a beginning, and the seed of what follows it."""

    question: str
    seed: int


def items(text: str) -> list[str]:
    """The parts of a list that is written with commas."""
    return [item.strip() for item in text.split(",")]


def topics(held_out: bool) -> list[str]:
    """Every seventh topic is held out, and is in no training question."""
    return [topic for index, topic in enumerate(items(TOPICS)) if (index % 7 == 3) == held_out]


def rounds(held_out: bool, seed: int) -> Iterator[list[Request]]:
    """A file's requests, all different."""
    choices = product(TASKS, topics(held_out), items(MANNERS))
    questions = [task.format(topic=topic, manner=how) for task, topic, how in choices]
    generator = random.Random(f"{held_out} {seed}")
    generator.shuffle(questions)
    size = HELD_OUT_ROUND if held_out else ROUND
    for start in range(0, len(questions), size):
        yield [Request(question, generator.getrandbits(31)) for question in questions[start : start + size]]


def converse(url: str, request: Request, args: argparse.Namespace) -> tuple[str, int]:
    """A line of a file, and about how many tokens it holds."""
    messages = [{"role": "user", "content": request.question}]
    sampling = {"temperature": args.temperature, "seed": request.seed, "max_tokens": args.reply_tokens}
    reply = call(f"{url}/v1/chat/completions", {"messages": messages, **sampling})
    choice, usage = reply["choices"][0], reply["usage"]
    written = text = choice["message"]["content"] or ""
    # A turn that ends in mid-sentence would teach the student to stop there.
    if choice["finish_reason"] == "length" and (sentences := re.match(r".*[a-z][.!?]", written, re.DOTALL)):
        text = sentences.group()
    tokens = usage["prompt_tokens"] + usage["completion_tokens"] * len(text) // max(len(written), 1)
    return json.dumps({"messages": [*messages, {"role": "assistant", "content": text}]}) + "\n", tokens


def write(url: str, path: Path, held_out: bool, args: argparse.Namespace) -> None:
    """Adds rounds of conversations to a file until it has its tokens."""
    wanted, total = args.held_out_tokens if held_out else args.tokens, 0
    with path.open("w", encoding="utf-8") as file, ThreadPoolExecutor(args.concurrency) as pool:
        for requests in rounds(held_out, args.seed):
            if total >= wanted:
                return
            for line, tokens in pool.map(lambda request: converse(url, request, args), requests):
                file.write(line)
                total += tokens
            file.flush()
            print(f"{path.name}: about {total} of {wanted} tokens", flush=True)


def with_codes(text: str, count: int, generator: random.Random) -> str:
    """States each of some random numbers twice, between sentences. The teacher predicts the second from the first."""
    sentences = re.split(r"(?<=[.!?] )", text)
    for topic in generator.sample(topics(False), count):
        name = f"{generator.choice(['number', 'code', 'reference'])} for {topic}"
        fact = f"{name} is {generator.randrange(10 ** generator.randint(3, 7))}. "
        for lead in ("The ", generator.choice(["The ", "Note that the ", "Recall that the "])):
            sentences.insert(generator.randrange(len(sentences)), lead + fact)
    return "".join(sentences)


def document(url: str, request: Request, codes: int) -> tuple[str, int]:
    """A line in which the teacher continues a beginning with its own distribution, and how many tokens it holds."""
    sampling = {"temperature": 1, "top_p": 1, "top_k": 0, "seed": request.seed, "max_tokens": DOCUMENT_TOKENS}
    reply = call(f"{url}/v1/completions", {"prompt": request.question, **sampling})
    text = with_codes(request.question + reply["choices"][0]["text"], codes, random.Random(request.seed))
    return json.dumps({"text": text}) + "\n", reply["usage"]["total_tokens"]


def add_documents(url: str, path: Path, args: argparse.Namespace) -> None:
    """Adds plain documents. Half begin with a few sentences of people's prose, and half with a heading."""
    generator, total = random.Random(f"documents {args.seed}"), 0
    sentences = re.split(r"(?<=[.!?])\s+", PROSE.read_text(encoding="utf-8").strip())

    def request() -> Request:
        start, fields = generator.randrange(len(sentences)), {"number": generator.randrange(10, 99)}
        heading = generator.choice(BEGINNINGS).format(topic=generator.choice(topics(False)), **fields)
        prose = " ".join(" ".join(sentences[start : start + 3]).split()[:60])
        return Request(generator.choice([heading, prose]), generator.getrandbits(31))

    with path.open("a", encoding="utf-8") as file, ThreadPoolExecutor(args.concurrency) as pool:
        while total < args.document_tokens:
            count = min(DOCUMENT_ROUND, 1 + (args.document_tokens - total) // (DOCUMENT_TOKENS // 2))
            for line, tokens in pool.map(lambda own: document(url, own, args.codes), [request() for _ in range(count)]):
                file.write(line)
                total += tokens
            print(f"{path.name}: {total} of {args.document_tokens} tokens of documents", flush=True)


def main() -> None:
    """Serves the teacher, and writes both files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--held-out-tokens", type=int, default=10_000)
    parser.add_argument("--document-tokens", type=int, default=0, help="plain text to add to train.jsonl")
    parser.add_argument("--codes", type=int, choices=range(9), default=0, help="numbers to repeat in each document")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--reply-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    settings = ["model.quantize=Q8_0", f"server.max_concurrency={args.concurrency}", "hooks.enabled=false"]
    flags = ["--model", args.model, "--device", args.device, *(word for item in settings for word in ("--set", item))]
    with serving(BINARY, flags) as url:
        write(url, args.folder / "held_out.jsonl", True, args)
        write(url, args.folder / "train.jsonl", False, args)
        add_documents(url, args.folder / "train.jsonl", args)


if __name__ == "__main__":
    main()
