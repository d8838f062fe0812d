"""Has lm-evaluation-harness score local tasks through ws-host and through transformers, and compares the two.

Both run in F32. Against ws-host the harness sends batches of 64, and has no tokenizer of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from local_server import BINARY, TOOLS, serving

HOME = TOOLS / "lm-eval"
TESTS_PYTHON = TOOLS / "python/bin/python"
REQUIREMENTS = ["lm-eval[api]==0.4.13", "accelerate==1.16.0", "datasets==5.2.0"]
BATCH_SIZE = 64
TOLERANCE_NATS = 0.002
DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "merges.txt", "*.safetensors"], ignore_patterns=["*/*"]))
"""

COMMON = {"dataset_path": "json", "test_split": "test", "doc_to_text": "question"}
TASKS: dict[str, dict[str, Any]] = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_generate": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
# Each item's replies, by task, and each task's score.
Results = tuple[dict[str, list[list[Any]]], dict[str, float]]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def install() -> Path:
    """Gives the Python of an environment that has the harness, and borrows the tests' torch and transformers."""
    python, stamp = HOME / "bin/python", HOME / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == REQUIREMENTS:
        return python
    if not TESTS_PYTHON.exists():
        raise SystemExit("the tests' Python is missing; run `make setup-python`")
    print(f"installing lm-evaluation-harness into {HOME}", file=sys.stderr)
    output_of(TESTS_PYTHON, "-m", "venv", "--clear", HOME)
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    Path(output_of(python, "-c", where), "tests.pth").write_text(output_of(TESTS_PYTHON, "-c", where))
    output_of(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *REQUIREMENTS)
    stamp.write_text("\n".join(REQUIREMENTS))
    return python


def sums() -> list[dict[str, Any]]:
    """One full batch of questions. Their lengths differ, so that a reply in the wrong place shows."""
    items = []
    for index in range(BATCH_SIZE):
        left, right, label = 2 + index // 8, 2 + index % 8, index % 4
        question = "1 + 1 = 2, " * (1 + index % 3) + f"{left} + {right} ="
        choices = [str(left + right + place - label) for place in range(4)]
        items.append({"question": question, "choices": choices, "label": label, "answer": f" {left + right}"})
    return items


def write_tasks(folder: Path) -> None:
    data = folder / "sums.jsonl"
    data.write_text("".join(json.dumps(item) + "\n" for item in sums()))
    for name, task in TASKS.items():
        source = {"task": name, "dataset_kwargs": {"data_files": {"test": str(data)}}}
        (folder / f"{name}.yaml").write_text(json.dumps(COMMON | source | task))


def evaluate(python: Path, folder: Path, backend: str, arguments: str) -> Results:
    out = folder / backend
    command = [str(python), "-m", "lm_eval", "run", "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", str(folder), "--tasks", ",".join(TASKS), "--batch_size", str(BATCH_SIZE)]
    command += ["--log_samples", "--output_path", str(out)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    environment = os.environ | offline | {"no_proxy": "127.0.0.1", "OPENAI_API_KEY": "unused"}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr}\nthe harness failed with its {backend} backend")

    (summary,) = out.rglob("results_*.json")
    totals = json.loads(summary.read_text())["results"]
    replies, scores = {}, {}
    for name, task in TASKS.items():
        (log,) = out.rglob(f"samples_{name}_*.jsonl")
        samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
        replies[name] = [sample["filtered_resps"] for sample in samples]
        scores[name] = totals[name][f"{task['metric_list'][0]['metric']},none"]
    return replies, scores


def compare(served: Results, reference: Results) -> dict[str, Any]:
    (ours, our_scores), (theirs, their_scores) = served, reference
    items = zip(ours["sums_choice"], theirs["sums_choice"], strict=True)
    choices = [pair for item in items for pair in zip(*item, strict=True)]
    texts = list(zip(ours["sums_generate"], theirs["sums_generate"], strict=True))
    gaps = [abs(float(mine[0]) - float(other[0])) for mine, other in choices]
    flags_differ = sum(mine[1] != other[1] for mine, other in choices)
    texts_differ = sum(mine != other for mine, other in texts)
    close = all(gap <= TOLERANCE_NATS for gap in gaps)
    return {
        "scores": {"ws-host": our_scores, "transformers": their_scores},
        "loglikelihoods": len(choices),
        "worst_gap_nats": max(gaps),
        "greedy_flags_that_differ": flags_differ,
        "generations": len(texts),
        "generations_that_differ": texts_differ,
        "agree": close and not flags_differ and not texts_differ and our_scores == their_scores,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default=BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    args = parser.parse_args()

    python = install()
    model = Path(args.model if Path(args.model).is_dir() else output_of(python, "-c", DOWNLOAD, args.model)).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tasks(folder)
        flags = ["--model", str(model), "--device", "cpu", "--data", scratch, "--set", "model.precision=f32"]
        with serving(args.binary, flags) as url:
            remote = f"model=any,base_url={url}/v1/completions,tokenizer_backend=remote"
            served = evaluate(python, folder, "local-completions", remote)
        report = compare(served, evaluate(python, folder, "hf", f"pretrained={model},dtype=float32"))
    print(json.dumps(report, indent=2))
    sys.exit(not report["agree"])


if __name__ == "__main__":
    main()
