"""Compares latent recall with recalled text in the prompt: the cost of a long chat, and two-hop questions."""

import argparse
import random
import re
import statistics
import tempfile
import time
from typing import Any

from local_server import BINARY, call, serving

Message = dict[str, str]

NAMES = re.findall(
    r"\w+",
    "Alice Bruno Clara Diego Elena Farid Greta Hugo Irene Jonas Karin Lucas Marta Nadia Oscar Priya Quentin Rosa "
    "Samuel Tara Ursula Victor Wendy Xavier Yusuf Zoe Amir Bella Conrad Daria Emil Fiona",
)
RELATIONS = ["manager", "landlord", "dentist", "neighbour", "accountant", "coach"]
SYSTEM = "You are an office assistant."
PADDING = "Please check each entry against the staff list before you file it, since codes change often. " * 3
REPLY_TOKENS = 64
TWO_STEPS = (
    "You are an office assistant. First say who the person is. Then give their code. For example: "
    "Your teacher is Paul, and the locker code of Paul is 1234."
)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def store(self, namespace: str, facts: list[str]) -> None:
        call(f"{self.url}/v1/memory/{namespace}", {"messages": [message("user", fact) for fact in facts]})

    def search(self, namespace: str, query: str) -> list[str]:
        return [hit["text"] for hit in call(f"{self.url}/v1/memory/{namespace}/search", {"query": query})["data"]]

    def chat(self, messages: list[Message], extra: dict[str, Any], **fields: Any) -> Any:
        body = {"messages": messages, "temperature": 0, "extra": extra} | fields
        return call(f"{self.url}/v1/chat/completions", body)


def codes(rng: random.Random) -> dict[str, int]:
    return dict(zip(NAMES, rng.sample(range(1000, 10_000), len(NAMES)), strict=True))


def stated(name: str, code: int) -> str:
    return f"The locker code of {name} is {code}."


def chat_cost(client: Client, turns: int) -> None:
    """Every turn recalls another fact. The replies are scripted, so that all arms do the same work."""
    facts = codes(random.Random(1))
    client.store("chat", [stated(*fact) for fact in facts.items()])
    client.search("chat", "Which code loads the models?")
    memory = {"namespace": "chat", "write": False}
    arms: dict[str, dict[str, Any]] = {
        "No memory": {},
        "Latent recall": {"memory": memory},
        "Text in the last turn": {"memory": memory | {"prompt_tokens": 1024}},
        "Text in the system prompt": {},
    }
    print("| Recall | Tokens computed | Billed prompt tokens | First token, median ms | Last five turns, ms |")
    print("|---|---|---|---|---|")
    for arm, extra in arms.items():
        history: list[Message] = []
        computed, billed, times = 0, 0, []
        for name, code in list(facts.items())[:turns]:
            history.append(message("user", f"What is the locker code of {name}?"))
            began, system = time.perf_counter(), SYSTEM
            if arm == "Text in the system prompt":
                system += "".join(f"\n{text}" for text in client.search("chat", history[-1]["content"]))
            reply = client.chat(
                [message("system", system), *history], extra | {"trace": True}, max_tokens=1, cache_salt=arm
            )
            times.append(1000 * (time.perf_counter() - began))
            usage, latent = reply["usage"], reply["extra"]["trace"]["steps"][0]["recalled_entries"]
            computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] + latent
            billed += usage["prompt_tokens"]
            history.append(message("assistant", f"{stated(name, code)} {PADDING}"))
        median, last = statistics.median(times), statistics.median(times[-5:])
        print(f"| {arm} | {computed:,} | {billed:,} | {median:.0f} | {last:.0f} |")


def two_hops(client: Client, items: int, seed: int) -> None:
    """The question names a relation, one fact names that person, and another gives their code."""
    rng = random.Random(seed)
    arms: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "Text in the prompt": ({"prompt_tokens": 1024}, {}),
        "Latent recall under `follow-up`": ({}, {"controller": "follow-up"}),
        "Text in the prompt, `top_k: 1`": ({"prompt_tokens": 1024, "top_k": 1}, {}),
        "Latent recall under `follow-up`, `top_k: 1`": ({"top_k": 1}, {"controller": "follow-up"}),
    }
    found, right = dict.fromkeys(arms, 0), dict.fromkeys(arms, 0)
    for item in range(items):
        facts, people = codes(rng), dict(zip(RELATIONS, rng.sample(NAMES, len(RELATIONS)), strict=True))
        texts = [stated(*fact) for fact in facts.items()] + [f"My {who} is {name}." for who, name in people.items()]
        client.store(f"hops-{item}", rng.sample(texts, len(texts)))
        relation = rng.choice(RELATIONS)
        expected = str(facts[people[relation]])
        messages = [message("system", TWO_STEPS), message("user", f"Who is my {relation}, and what is their code?")]
        for arm, (memory, extra) in arms.items():
            memory = memory | {"namespace": f"hops-{item}", "write": False}
            reply = client.chat(messages, extra | {"memory": memory}, max_tokens=REPLY_TOKENS)
            found[arm] += any(expected in hit["text"] for hit in reply["extra"]["recalled"])
            right[arm] += re.findall(r"\d+", reply["choices"][0]["message"]["content"])[:1] == [expected]
    print(f"| Recall | Second fact recalled, of {items} | Right answers |\n|---|---|---|")
    print("\n".join(f"| {arm} | {found[arm]} | {right[arm]} |" for arm in arms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags, such as --model, go to `ws-host serve`."
    parser.add_argument("--binary", default=BINARY)
    parser.add_argument("--turns", type=int, default=30, choices=range(len(NAMES) + 1), metavar="0..32")
    parser.add_argument("-n", type=int, default=50, help="two-hop questions")
    parser.add_argument("--seed", type=int, default=1)
    args, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as data, serving(args.binary, [*serve_flags, "--data", data]) as url:
        if args.turns:
            chat_cost(Client(url), args.turns)
            print()
        if args.n:
            two_hops(Client(url), args.n, args.seed)


if __name__ == "__main__":
    main()
