"""The PyTorch trainer's `adapter` job, against the embedded trainer with the same seed."""

import json
import random
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer

from models.scoring import EXACT, EXACT_TOLERANCE
from support import Server, jobs, run
from support.server import eventually
from ws_train.__main__ import run as run_job
from ws_train.events import Refusal

WORDS = "the a one two sea land ship port wind rain goes comes sees has old new long short and but"
HOOKS = {"layers": [1, 3], "probe_dim": 8, "slots": 2, "slot_dim": 6, "iterations": 2, "nvirt": 3}
# Low enough for some deltas to be clipped.
HOOKS |= {"max_write_ratio": 0.01}
STEPS = 10
# The entries start high in the softmax, so that a fault in them moves the loss, and the entropy gate is half shut.
FLAGS = ["--steps", STEPS, "--logit-bias=-1", "--batch-tokens=60", "--rank=3", "--seed=3", "--gate-threshold=5"]
FLAGS += ["--anchor-passages=1", "--anchor-chats=0", "--anchor-windows=3", "--set", "model.harmony_date=2025-01-01"]


def prose(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def turns(seed: int) -> list[dict]:
    """Some prompts pass gpt-oss's window, and some replies pass the depth of backpropagation."""
    return [
        {"role": "user", "content": prose(25 * seed, seed)},
        {"role": "assistant", "content": prose(4 * seed, -seed)},
    ]


CHATS = {"replies": [turns(seed) for seed in (1, 2, 3, 5)], "held_out_replies": [turns(seed) for seed in (4, 6)]}


def train(model: Path, folder: Path, stem: str, *flags) -> dict:
    """Runs `ws-host train`, and returns the log."""
    for name, chats in CHATS.items():
        (folder / name).write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))
    (folder / "anchor").write_text(prose(130, 0))
    files = ["--conversations", folder / "replies", "--held-out", folder / "held_out_replies", "--data", folder]
    files += ["--anchor", folder / "anchor", "--out", folder / f"{stem}.safetensors"]
    hooks = [word for key, value in HOOKS.items() for word in ("--set", f"hooks.{key}={value}")]
    done = run("train", "--model", model, "--device", "cpu", *files, *hooks, *FLAGS, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / f"{stem}.log.json").read_text())


def examples(model: Path) -> dict:
    """The tokens that `ws-host train` makes of the same files."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    harmony = tokenizer.token_to_id("<|return|>") is not None
    markup = "<|channel|>final<|message|>{}<|return|>" if harmony else "{}<|im_end|>"
    with Server(model, {"model.harmony_date": "2025-01-01"}) as server:

        def example(question: dict, answer: dict) -> dict:
            prompt = server.chat([question], max_tokens=1, return_token_ids=True)["prompt_token_ids"]
            return {"prompt": prompt, "reply": tokenizer.encode(markup.format(answer["content"])).ids}

        data = {name: [example(*messages) for messages in chats] for name, chats in CHATS.items()}
    anchor = tokenizer.encode(prose(130, 0)).ids
    return data | {"anchors": [{"prompt": anchor[:8], "reply": anchor[8:128]}], "held_out_anchors": []}


def metadata_of(adapter: Path) -> dict:
    return safe_open(adapter, "pt").metadata()


@pytest.fixture(scope="module", params=["gpt_oss", "llama"])
def both(request, tmp_path_factory) -> tuple[Path, dict, dict]:
    """The folder with both adapters, the embedded trainer's log, and the job."""
    model, folder = request.getfixturevalue(f"tiny_{request.param}"), tmp_path_factory.mktemp("adapters")
    log = train(model, folder, "candle", *["--shared-projector"] * (request.param == "llama"))
    base = {key: text for key, text in metadata_of(folder / "candle.safetensors").items() if key.startswith("base_")}
    settings = {key: value for key, value in log["settings"].items() if key != "memory_mib"}
    job = {"model": model, "data": examples(model), "hooks": HOOKS, "settings": settings, "evaluate_every": None}
    job |= {"out": "torch.safetensors", "base": base, "results": "results.json", "hardware": jobs.HARDWARE}
    run_job("adapter", jobs.write(folder, job))
    return folder, log, job


def results_of(folder: Path) -> dict:
    return json.loads((folder / "results.json").read_text())


def test_each_steps_losses_and_gradient_are_the_embedded_trainers(both):
    folder, log, _ = both
    assert len(log["steps"]) == STEPS
    for found, expected in zip(results_of(folder)["steps"], log["steps"], strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_so_are_the_held_out_scores(both):
    folder, log, _ = both
    for found, expected in zip(results_of(folder)["evaluations"], log["evaluations"], strict=True):
        assert found == expected | {"replies": pytest.approx(expected["replies"], rel=1e-3, abs=1e-5)}


def test_every_tensor_moves_as_the_embedded_trainer_moves_it(both, tmp_path):
    folder, _, job = both
    still = job["settings"] | {"steps": 1, "slot_rate": 0, "entry_rate": 0, "delta_rate": 0}
    run_job("adapter", jobs.write(tmp_path, job | {"settings": still}))
    start = load_file(tmp_path / "torch.safetensors")
    found, expected = (load_file(folder / f"{name}.safetensors") for name in ("torch", "candle"))
    assert metadata_of(folder / "torch.safetensors") == metadata_of(folder / "candle.safetensors")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.dist(found[name], tensor) < 0.01 * torch.dist(start[name], tensor), name


def test_the_server_gives_the_same_logprobs_with_either_adapter(both, serve):
    folder, _, job = both

    def logprobs(**adapter) -> list[float]:
        server = serve(job["model"], EXACT | {f"hooks.{key}": str(path) for key, path in adapter.items()})
        reply = server.chat(turns(4)[:1], max_tokens=6, logprobs=True)
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    found, expected = (logprobs(adapter=folder / f"{name}.safetensors") for name in ("torch", "candle"))
    assert found == pytest.approx(expected, abs=EXACT_TOLERANCE)
    assert found != pytest.approx(logprobs(), abs=EXACT_TOLERANCE)


def test_the_controllers_features_are_those_of_the_plain_model(both, serve):
    folder, _, job = both
    example, steps = job["data"]["held_out_replies"][0], results_of(folder)["held_out_predictions"][0]
    tokens, server = example["prompt"] + example["reply"], serve(job["model"], EXACT)
    scored = server.complete(tokens, echo=True, logprobs=2, max_tokens=0, return_tokens_as_token_ids=True)
    tops = scored["choices"][0]["logprobs"]["top_logprobs"][len(example["prompt"]) :]
    for step, top, token in zip(steps, tops, example["reply"], strict=True):
        first, second, *_ = sorted(top.values(), reverse=True)
        assert (step["top_logprob"], step["margin"]) == pytest.approx((first, first - second), abs=EXACT_TOLERANCE)
        assert step["missed"] == (max(top, key=top.get) != f"token_id:{token}")


def test_the_command_writes_the_same_files_with_either_trainer(both, tmp_path):
    folder, log, job = both
    flags = ["--shared-projector"] * job["settings"]["shared_projector"]
    found = train(job["model"], tmp_path, "torch", "--trainer=pytorch", *flags)
    assert (found["hardware"]["device"], log["hardware"]) == ("cpu", None)
    assert found["steps"] == [pytest.approx(step, rel=1e-3, abs=1e-5) for step in log["steps"]]
    assert found["controller"] == pytest.approx(log["controller"], abs=0.05)
    assert metadata_of(tmp_path / "torch.safetensors") == metadata_of(folder / "candle.safetensors")


def test_in_bf16_the_losses_stay_close(both, tmp_path):
    _, log, job = both
    run_job("adapter", jobs.write(tmp_path, job | {"hardware": jobs.HARDWARE | {"precision": "bf16"}}))
    found, exact = ([step["reply"] for step in own["steps"]] for own in (results_of(tmp_path), log))
    assert found == pytest.approx(exact, rel=0.03)


def test_too_little_memory_is_refused_before_training(both, tmp_path):
    with pytest.raises(Refusal, match=r"the model needs \d+ MiB, .* and --memory-mib allows 1$"):
        run_job("adapter", jobs.write(tmp_path, both[2] | {"hardware": jobs.HARDWARE | {"memory_mib": 1}}))
    assert not (tmp_path / "torch.safetensors").exists()


def test_the_curve_has_a_point_of_each_loss_for_each_step(both):
    lines = ElementTree.parse(both[0] / "candle.curve.svg").findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines].count(STEPS) == 2


def killed(folder: Path, job: dict) -> Path:
    """Ends a run as a killed ws-host does, by closing its standard input, and returns its checkpoint."""
    checkpoint, path = folder / "torch.checkpoint.pt", jobs.write(folder, job)
    with jobs.start("adapter", path, "--exit-with-stdin", stdin=subprocess.PIPE) as process:
        eventually(checkpoint.exists, "a checkpoint")
        process.stdin.close()
        assert process.wait() == 1 and not (folder / "torch.safetensors").exists()
    return checkpoint


def test_a_killed_run_resumes_to_the_adapter_of_an_unbroken_one(both, tmp_path, capsys):
    job = both[2] | {"settings": both[2]["settings"] | {"steps": 30}, "evaluate_every": 8}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    checkpoint = killed(broken, job)
    for folder in (whole, broken):
        run_job("adapter", jobs.write(folder, job))
    assert capsys.readouterr().out.count("resuming after step") == 1 and not checkpoint.exists()
    assert results_of(broken) | {"hardware": None} == results_of(whole) | {"hardware": None}
    found, expected = (load_file(folder / "torch.safetensors") for folder in (broken, whole))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_checkpoint_that_is_damaged_or_another_runs_is_refused(both, tmp_path):
    job = both[2] | {"settings": both[2]["settings"] | {"steps": 1000}}
    checkpoint = killed(tmp_path, job)
    saved = checkpoint.read_bytes()
    probes = torch.load(checkpoint)["state"]["trainer"]["variables"]["probes"].numpy().tobytes()
    for content, change, complaint in [
        (saved, {"settings": job["settings"] | {"seed": 4}}, "--seed was 3 and is now 4"),
        (saved, {"hooks": HOOKS | {"nvirt": 2}}, "hooks.nvirt was 3 and is now 2"),
        (saved, {"data": job["data"] | {"replies": job["data"]["replies"][1:]}}, "the conversations .* changed"),
        (saved, {"data": job["data"] | {"anchors": []}}, "the anchors changed"),
        (saved, {"base": job["base"] | {"base_fingerprint": "0" * 16}}, "the model changed"),
        (saved[:-100], {}, "it is damaged"),
        (saved.replace(probes, probes[::-1]), {}, "it is damaged"),
        (b"", {}, "it is damaged"),
    ]:
        checkpoint.write_bytes(content)
        with pytest.raises(Refusal, match=f"cannot resume from .*torch.checkpoint.pt: {complaint}.*Delete it"):
            run_job("adapter", jobs.write(tmp_path, job | change))
        assert checkpoint.read_bytes() == content


def test_a_run_that_diverges_leaves_no_checkpoint_in_the_way_of_lower_rates(both, tmp_path):
    with pytest.raises(Refusal, match="training diverged at step 2; lower the learning rates"):
        run_job("adapter", jobs.write(tmp_path, both[2] | {"settings": both[2]["settings"] | {"entry_rate": 1e30}}))
    assert [path.name for path in tmp_path.iterdir()] == ["job.json"]
