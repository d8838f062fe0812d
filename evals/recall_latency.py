"""Times whole recalls, with embedding, reranking and the policy, in one large namespace."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from local_server import BINARY, call, serving

PEOPLE = (
    "the nurse|our landlord|a pilot|the auditor|my sister|the night shift|a supplier|the referee|a customer|"
    "the librarian|our gardener|the orchestra|a student|the harbour master|the chef|a geologist|the council"
)
DEEDS = (
    "repaired|cancelled|measured|lost|approved|photographed|sold|translated|inspected|borrowed|painted|insured|"
    "replaced|weighed|rejected|delivered|counted|cleaned"
)
QUALITIES = "overdue|fragile|encrypted|rusty|frozen|leaking|wireless|antique|unsigned|noisy|stolen|solar|spare"
THINGS = (
    "invoice|violin|database backup|passport|telescope|water pump|vaccine batch|mortgage offer|tractor|wedding cake|"
    "firewall rule|kayak|manuscript|train ticket|beehive|turbine blade|chess trophy|tax return|wheelchair|roof"
)
PLACES = (
    "in Lisbon|at the clinic|behind the stadium|on the ferry|in the basement|near Osaka|at the border|"
    "in the vineyard|at the airport|by the river|at the museum|in Nairobi|at the school|in the desert"
)
REASONS = (
    "because a storm was forecast|after the budget was cut|before the election|to pass the safety audit|"
    "while the power was out|since the warranty had expired|for a birthday|during the strike|to settle a lawsuit"
)
NAMESPACE = "large"


def parts(rng: random.Random) -> list[str]:
    return [rng.choice(words.split("|")) for words in (PEOPLE, DEEDS, QUALITIES, THINGS, PLACES, REASONS)]


def episode(rng: random.Random) -> str:
    """Two sentences of about 170 characters in all, which is a typical turn of real conversation."""
    return " ".join("Then {} {} the {} {} {} {}.".format(*parts(rng)) for _ in range(2))


def question(rng: random.Random) -> str:
    person, _, _, thing, place, _ = parts(rng)
    return f"Can you remind me what {person} did with that {thing} {place}?"


def fill(binary: str, data: Path, episodes: int) -> None:
    """Imports the episodes, as conversations of 20. Those that the folder already holds are skipped."""
    rng = random.Random(1)
    rows = ({"outcome": episode(rng), "role": "user", "thread": number // 20} for number in range(episodes))
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    command = [binary, "memory", "import", "-", "--namespace", NAMESPACE, "--data", str(data)]
    subprocess.run(command, input=lines, text=True, check=True, stdout=sys.stderr)


def measure(url: str, searches: int, clients: int) -> dict[str, float]:
    def search(query: str) -> tuple[float, bool]:
        began = time.perf_counter()
        hits = call(f"{url}/v1/memory/{NAMESPACE}/search", {"query": query})["data"]
        return 1000 * (time.perf_counter() - began), any(hit["why"]["reranker"] is not None for hit in hits)

    rng = random.Random(2)
    first, _ = search(question(rng))
    alone = [search(question(rng)) for _ in range(searches)]
    times = sorted(milliseconds for milliseconds, _ in alone)
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(search, [question(rng) for _ in range(searches)]))
    return {
        "episodes": call(f"{url}/v1/memory/{NAMESPACE}?limit=1")["total"],
        "first_ms": round(first),
        "median_ms": round(statistics.median(times)),
        "p99_ms": round(times[len(times) * 99 // 100]),
        "reranked": sum(reranked for _, reranked in alone) / searches,
        "per_second_under_load": round(searches / (time.perf_counter() - began), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags, such as --model, go to `ws-host serve`."
    parser.add_argument("--binary", default=BINARY)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8, help="how many search at once in the test under load")
    parser.add_argument("--data", type=Path, help="a folder that keeps the store, which is slow to embed")
    args, serve_flags = parser.parse_known_args()
    if min(args.episodes, args.searches, args.clients) < 1:
        parser.error("expected counts of at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or Path(scratch)
        fill(args.binary, data, args.episodes)
        with serving(args.binary, [*serve_flags, "--data", str(data)]) as url:
            print(json.dumps(measure(url, args.searches, args.clients)))


if __name__ == "__main__":
    main()
