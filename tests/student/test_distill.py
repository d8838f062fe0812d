"""`ws-host student distill` on the tiny models."""

import json
import random
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from folders import config_of, differing, tensors_of
from reference import load_student
from tokenizers import Tokenizer

from models.scoring import EXACT, EXACT_TOLERANCE, random_prompt, score
from support import binary, gguf_files, run, tiny
from support.server import environment, eventually

WORDS = "the a one two sea land ship port wind rain goes comes sees has old new long short and but"
SHORT = {"context": 24, "held_out_tokens": 48, "curve_tokens": 24, "reply_tokens": 3, "warm_up": 0}
SHORT |= {"device": "cpu"}
# Large enough for a step to show in BF16.
RATES = {f"{kind}_rate": 0.05 for kind in ("input", "output", "vector", "expert", "router")}
THREE_PHASES = {"steps_a": 2, "steps_b": 2, "steps_c": 2, "long_context": 40}


def prose(words: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def written(path: Path, text: str) -> Path:
    path.write_bytes(text.encode())
    return path


def words(**flags) -> list[str]:
    """A command line. True is a switch."""
    pairs = [(f"--{name.replace('_', '-')}", value) for name, value in (SHORT | flags).items()]
    return ["student", "distill", *(flag if value is True else f"{flag}={value}" for flag, value in pairs)]


def distil(**flags) -> str:
    done = run(*words(**flags))
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(**flags) -> str:
    done = run(*words(**flags))
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def report_of(out: Path) -> dict:
    return json.loads((out / "report.json").read_text())


@pytest.fixture(scope="module")
def inputs(tiny_gpt_oss, lively_students, tmp_path_factory) -> dict:
    data = written(tmp_path_factory.mktemp("data") / "prose.txt", prose(900))
    return {"teacher": tiny_gpt_oss, "student": lively_students["gpt_oss"], "data": data}


@pytest.fixture(scope="module")
def llama(inputs, tiny_llama, fresh_students) -> dict:
    return inputs | {"teacher": tiny_llama, "student": fresh_students["llama"], "steps_a": 1, "steps_b": 0}


@pytest.fixture(scope="module")
def trained(inputs, tmp_path_factory) -> dict:
    """The flags of a finished run."""
    flags = inputs | RATES | THREE_PHASES | {"out": tmp_path_factory.mktemp("trained") / "out"}
    distil(**flags)
    return flags


def test_each_phase_changes_exactly_the_tensors_that_it_frees(trained):
    before, parts = tensors_of(trained["student"]), ()
    for phase, part in [("a", ".self_attn."), ("b", ".mlp.experts."), ("c", ".mlp.router.")]:
        after, parts = tensors_of(trained["out"] / f"phase-{phase}"), (*parts, part)
        assert any(part in name for name in before)
        assert differing(before, after) == {name for name in before if any(part in name for part in parts)}
        assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
        before = after
    assert not differing(before, tensors_of(trained["out"]))


def test_phase_b_frees_a_llamas_mlp(llama, tmp_path):
    distil(**llama | RATES | {"steps_b": 1}, out=tmp_path)
    before = tensors_of(tmp_path / "phase-a")
    assert differing(before, tensors_of(tmp_path)) == {
        name for name in before if ".self_attn." in name or ".mlp." in name
    }


def test_the_report_has_every_stage_and_the_folder_serves_what_it_shows(trained, serve):
    report = report_of(trained["out"])
    assert (report["finished"], report["control"], report["trained_tokens"]) == (True, None, 4 * 24 + 8 * 40)
    assert [stage["phase"] for stage in report["stages"]] == [None, "A", "B", "C"]
    assert [point["step"] for point in report["curve"]] == [0, 2, 4, 6]
    aligning, *later = (step["terms"] for step in report["steps"])
    assert aligning is None and [terms["router_kl"] > 0 for terms in later] == [False] * 3 + [True] * 2
    assert "Phase C" in (trained["out"] / "curve.svg").read_text()
    server = serve(trained["out"], EXACT | {"hooks.enabled": False})
    for sample in report["stages"][-1]["samples"]:
        assert server.complete(sample["prompt"], max_tokens=3)["choices"][0]["text"] == sample["reply"]


def traced(model, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The logits, and each layer's residual and router logits."""
    hidden, routes = [], []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
        layer.mlp.register_forward_pre_hook(
            lambda mlp, given: routes.append(given[0][0] @ mlp.router.weight.T + mlp.router.bias)
        )
    return model(tokens[None], use_cache=False).logits[0], torch.stack(hidden), torch.stack(routes)


def divergence(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1).mean()


def one_step(inputs: dict, folder: Path, **flags) -> torch.Tensor:
    """Distils into `folder / "out"` on one passage, which is longer than the window, and gives its tokens."""
    text, config = prose(140), config_of(inputs["student"])
    encoding = Tokenizer.from_file(str(inputs["teacher"] / "tokenizer.json")).encode(text, add_special_tokens=False)
    tokens = torch.tensor([config["bos_token_id"], *encoding.ids, config["eos_token_id"]])
    data = written(folder / "one.txt", text)
    flags = inputs | RATES | {"data": data, "steps_a": 0, "steps_b": 0} | flags
    distil(**flags, held_out=data, context=len(tokens) - 1, batch=1, out=folder / "out")
    return tokens


def assert_descended(out: Path, student, loss: torch.Tensor):
    """The first step had this loss and its gradient. Adam then moves each number against its gradient's sign."""
    loss.backward()
    free = {name: own for name, own in student.named_parameters() if own.requires_grad}
    norm = torch.cat([own.grad.flatten() for own in free.values()]).double().norm()
    step, after = report_of(out)["steps"][0], tensors_of(out)
    assert (step["loss"], step["gradient"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    for name, own in free.items():
        clear = own.grad.abs() > 0.01 * own.grad.abs().max()
        assert torch.equal((own - after[name]).sign()[clear], own.grad.sign()[clear]), name


def test_alignment_fits_each_mixer_to_the_teachers_attention_on_the_teachers_input(inputs, tmp_path):
    tokens = one_step(inputs, tmp_path, steps_a=1, align_share=1)
    student, teacher, calls = load_student(inputs["student"]), tiny.gpt_oss().model, []
    for layer in teacher.model.layers:
        layer.self_attn.register_forward_hook(lambda _, __, given, out: calls.append((given, out[0])), with_kwargs=True)
    teacher(tokens[None, :-1], use_cache=False)
    errors = [
        (layer.self_attn.requires_grad_()(**given)[0] - target).square().sum() / target.square().sum()
        for layer, (given, target) in zip(student.model.layers, calls, strict=True)
    ]
    assert_descended(tmp_path / "out", student, torch.stack(errors).mean())


@pytest.mark.parametrize("phase", ["a", "c"])
def test_the_first_steps_losses_and_gradients_are_pytorchs(inputs, tmp_path, phase):
    tokens = one_step(inputs, tmp_path, align_share=0, **{f"steps_{phase}": 1})
    student = load_student(inputs["student"])
    for layer in student.model.layers:
        layer.self_attn.requires_grad_()
        layer.mlp.requires_grad_(phase == "c")
    logits, hidden, routes = traced(student, tokens[:-1])
    teacher_logits, teacher_hidden, teacher_routes = traced(tiny.gpt_oss().model, tokens[:-1])
    terms = {
        "cross_entropy": torch.nn.functional.cross_entropy(logits, tokens[1:]),
        "soft_kl": 4 * divergence(teacher_logits / 2, logits / 2),
        "cosine": 1 - torch.cosine_similarity(hidden, teacher_hidden, dim=-1).mean(),
        "router_kl": divergence(teacher_routes, routes) * (phase == "c"),
    }
    loss = sum(weight * term for weight, term in zip([0.2, 0.2, 0.6, 0.1], terms.values(), strict=True))
    assert_descended(tmp_path / "out", student, loss)
    scores = {
        "kl": divergence(teacher_logits, logits),
        "perplexity": terms["cross_entropy"].exp(),
        "teacher_perplexity": torch.nn.functional.cross_entropy(teacher_logits, tokens[1:]).exp(),
        "agreement": (logits.argmax(-1) == teacher_logits.argmax(-1)).float().mean(),
    }
    report = report_of(tmp_path / "out")
    for found, expected in [(report["steps"][0]["terms"], terms), (report["stages"][0]["scores"], scores)]:
        expected = {name: value.item() for name, value in expected.items()}
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_killed_run_resumes_and_writes_the_bytes_of_an_unbroken_one(inputs, tmp_path):
    flags = inputs | {"steps_a": 20, "steps_b": 20, "steps_c": 20, "checkpoint_every": 3, "curve_every": 7}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    distil(**flags, out=whole)
    for steps in (3, 27):
        with subprocess.Popen([binary(), *words(**flags, out=broken)], env=environment()) as process:
            try:
                eventually(
                    lambda steps=steps: (broken / "report.json").exists() and len(report_of(broken)["steps"]) >= steps,
                    "a checkpoint",
                )
            finally:
                process.kill()
        assert not report_of(broken)["finished"] and not (broken / "config.json").exists()
    assert "resuming after step" in distil(**flags, out=broken)

    def files(out: Path) -> dict:
        timed = ("report.json", "checkpoint.bin")
        paths = [path for path in out.rglob("*") if path.is_file()]
        return {path.relative_to(out): path.name in timed or path.read_bytes() for path in paths}

    assert files(broken) == files(whole)
    assert report_of(broken) | {"training_seconds": 0} == report_of(whole) | {"training_seconds": 0}


def test_a_run_is_not_resumed_with_other_settings_data_or_models(trained, fresh_students, tmp_path):
    flags = trained | {"out": shutil.copytree(trained["out"], tmp_path / "out")}
    assert "--seed was 0 and is now 4" in refusal(**flags, seed=4)
    assert "--data was" in refusal(**flags | {"data": written(tmp_path / "other.txt", prose(900, seed=1))})
    assert "--student was" in refusal(**flags | {"student": fresh_students["gpt_oss"]})
    assert "resuming after step 6" in distil(**flags, checkpoint_every=1)
    assert report_of(flags["out"])["steps"] == report_of(trained["out"])["steps"]


def test_the_control_says_what_it_is_and_ignores_context(trained, tmp_path, serve):
    assert "only a control" in distil(**trained | {"out": tmp_path}, cut_mixing=True)
    assert "only a control" in report_of(tmp_path)["control"]

    def gap(folder: Path) -> float:
        server = serve(folder, EXACT)
        first, second = (score(server, [*random_prompt(length), 17, 23]).logprobs[-1] for length in (3, 40))
        return abs(first - second)

    assert gap(tmp_path) < EXACT_TOLERANCE < gap(trained["out"])


def test_documents_and_conversations_are_read_as_people_save_them(llama, tmp_path):
    turns = [{"role": "user", "content": prose(20)}, {"role": "assistant", "content": prose(40)}]
    lines = [json.dumps({"text": prose(40)}), json.dumps({"messages": turns})]
    saved = {"plain.jsonl": "\n".join(lines), "windows.txt": "\ufeff" + "\r\n \r\n".join(lines) + "\r\n"}
    saved["array.json"] = "[" + ",\n".join(lines) + "]"
    reports = []
    for name, text in saved.items():
        distil(**llama | {"data": written(tmp_path / name, text)}, prompt="Hello?", out=tmp_path / f"{name}.out")
        reports.append(report_of(tmp_path / f"{name}.out"))
    assert reports[0]["stages"] == reports[1]["stages"] == reports[2]["stages"]
    assert [sample["prompt"] for sample in reports[0]["stages"][0]["samples"]] == ["Hello?"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b" \n", "expected some text"),
        (b'{"text": "a"}\n\n{"text": \n', "line 3: not valid JSON"),
        (b'{"text": "a"}\n{"text": 4}', "line 2: text: expected a string, found 4"),
        (b'{"prompt": "a"}', "line 1: expected an object with `text` or `messages`"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 1: expected a message and then an assistant's"),
        (b'{"text": "a"}\n\xff', "line 2: the text is not UTF-8"),
        (b'{"text": "too short"}', "expected at least 48 tokens"),
    ],
)
def test_bad_data_is_refused_with_its_line_and_cause(llama, tmp_path, content, complaint):
    (tmp_path / "data.jsonl").write_bytes(content)
    assert complaint in refusal(**llama | {"data": tmp_path / "data.jsonl"}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_cannot_work_is_refused_before_anything_is_written(llama, inputs, tmp_path):
    for change, complaint in [
        ({"steps_c": 1}, "--steps-c: phase C trains the router, and this model has none"),
        ({"steps_a": 0}, "expected a step in some phase"),
        ({"batch": 0}, "--batch: expected 1 to"),
        ({"input_rate": "nan"}, "--input-rate: expected 0 to 1"),
        ({"memory_mib": 1}, "for the optimiser"),
        ({"student": llama["teacher"]}, "--student: expected a folder from `ws-host student init`"),
        ({"teacher": llama["student"]}, "--teacher: expected a model with plain attention"),
        ({"student": inputs["student"]}, "--student: expected the teacher's 6 layers, found 4"),
        ({"held_out": written(tmp_path / "few.txt", "a few")}, "expected at least 24 held-out tokens"),
    ]:
        assert complaint in refusal(**llama | change, out=tmp_path / "out")
        assert not (tmp_path / "out").exists()
    assert "is not empty" in refusal(**llama, out=tmp_path)


def losses_of(out: Path) -> list[float]:
    return [step["loss"] for step in report_of(out)["steps"]]


def test_two_sharded_processes_give_the_losses_of_one(inputs, tmp_path):
    distil(**inputs | THREE_PHASES, out=tmp_path / "one")
    assert ", sharded" in distil(**inputs | THREE_PHASES, processes=2, shard=True, out=tmp_path / "two")
    assert losses_of(tmp_path / "two") == pytest.approx(losses_of(tmp_path / "one"), rel=1e-4)
    complaint = refusal(**inputs, processes=2, batch=3, out=tmp_path / "odd")
    assert "--batch: expected a multiple of the 2 processes" in complaint and "Traceback" not in complaint


def test_a_gguf_teacher_gives_the_losses_of_its_folder_and_leaves_no_copy(inputs, tmp_path):
    flags, scratch = inputs | THREE_PHASES, tmp_path / "scratch"
    distil(**flags, out=tmp_path / "folder")
    scratch.mkdir()
    teacher = gguf_files.write(tiny.gpt_oss(), tmp_path / "tiny.gguf")
    done = run(*words(**flags | {"teacher": teacher}, out=tmp_path / "gguf"), env={"TMPDIR": str(scratch)})
    assert done.returncode == 0 and not list(scratch.glob("ws-host-job-*")), done.stderr
    assert losses_of(tmp_path / "gguf") == pytest.approx(losses_of(tmp_path / "folder"), rel=1e-4)


def test_a_written_job_runs_without_ws_host(llama, tmp_path):
    assert "torchrun" in distil(**llama, write_job=tmp_path / "job", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    command = [sys.executable, "-m", "ws_train", "distill", tmp_path / "job/job.json"]
    subprocess.run(command, env=environment({"PYTHONPATH": str(tmp_path / "job")}), check=True)
    assert report_of(tmp_path / "out")["finished"] and (tmp_path / "out/phase-a/config.json").exists()


def test_without_pytorch_the_error_gives_the_command_that_installs_it(llama, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    bare = tmp_path / "bare/bin/python"
    for python, complaint in [
        (bare, f"`{bare} -m pip install torch transformers`"),
        (tmp_path / "no", "cannot be run"),
    ]:
        done = run(*words(**llama, out=tmp_path / "out"), env={"WS_PYTHON": str(python)})
        assert done.returncode == 1 and complaint in done.stderr and not (tmp_path / "out").exists()


def test_an_adapter_cannot_be_trained_on_a_student(llama, tmp_path):
    turns = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]
    chats = written(tmp_path / "chats.jsonl", json.dumps({"messages": turns}))
    done = run("train", "--model", llama["student"], "--conversations", chats, "--out", tmp_path / "adapter")
    assert done.returncode == 1 and "found a TPA/KDA student" in done.stderr
