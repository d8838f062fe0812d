"""The PyTorch trainer's `distill` job: its processes, its memory, its start and its refusals."""

import functools
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from folders import config_of, differing, edited, enlivened, init, tensors_of
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from models.scoring import EXACT, assert_matches, random_prompt, score
from support import jobs, tiny
from support.server import eventually
from ws_train import head
from ws_train.distill import checkpoint, export, memory, transplant
from ws_train.events import Refusal
from ws_train.job import Hardware
from ws_train.network import Folder
from ws_train.world import World

CPU = torch.device("cpu")
PHASE_A = {"steps_b": 0, "steps_c": 0}


@pytest.fixture(scope="module")
def gpt_oss(tiny_gpt_oss, lively_students) -> tuple[Path, Path]:
    return tiny_gpt_oss, lively_students["gpt_oss"]


@pytest.fixture(scope="module")
def alone(gpt_oss, tmp_path_factory) -> Path:
    """A job that one process has taken through all three phases."""
    job = jobs.distillation(tmp_path_factory.mktemp("alone"), *gpt_oss)
    jobs.distil(job)
    return job


def numbers(report: dict) -> list[float]:
    """Every step's loss, gradient and terms, and every held-out KL."""
    steps = [[step["loss"], step["gradient"], *(step["terms"] or {}).values()] for step in report["steps"]]
    return [number for step in steps for number in step] + [point["kl"] for point in report["curve"]]


def finish(job: Path, processes: int) -> list[dict]:
    with jobs.start("distill", job, processes=processes) as process:
        events = [json.loads(line) for line in process.stdout]
    assert process.returncode == 0, events
    return events


def least_memory(folder: Path, models: tuple, processes: int = 1, **changes) -> int:
    """What the refusal says that a job needs."""
    job = jobs.distillation(folder, *models, memory_mib=1, **changes)
    with jobs.start("distill", job, processes=processes, stderr=subprocess.DEVNULL) as process:
        error = json.loads(process.stdout.readline())
    assert (process.returncode, error["event"]) == (1, "error") and not (folder / "out").exists()
    return int(re.match(r"this needs (\d+) MiB.* for the optimiser .* --memory-mib allows 1$", error["text"])[1])


@pytest.mark.parametrize("family", ["gpt_oss", "llama", "qwen2", "phi3"])
def test_a_teacher_is_run_as_transformers_runs_it(tmp_path, family):
    source, tokens = getattr(tiny, family)(), torch.tensor([random_prompt(150)])
    teacher = Folder(source.save(tmp_path, pack_experts=family == "gpt_oss", shards=2)).load(CPU, torch.float32)
    logits = teacher.model(tokens).output @ teacher.head.T
    torch.testing.assert_close(logits, source.model(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
def test_two_processes_give_the_losses_of_one(gpt_oss, alone, serve, tmp_path, shard):
    job = jobs.distillation(tmp_path, *gpt_oss, shard=shard)
    events = finish(job, 2)
    report, expected = jobs.report_of(job), jobs.report_of(alone)
    assert (report["hardware"]["processes"], report["hardware"]["sharded"]) == (2, shard)
    assert numbers(report) == pytest.approx(numbers(expected), rel=1e-4)
    assert [event["done"] for event in events if event["event"] == "progress"] == [1, 2, 3, 4, 5, 6]

    folder, prompt = tmp_path / "out/phase-c", random_prompt(20)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    found = model.generate(torch.tensor([prompt]), max_new_tokens=20, eos_token_id=None)[0, 20:].tolist()
    reply = serve(folder, EXACT).complete(prompt, max_tokens=20, return_token_ids=True, ignore_eos=True)
    assert found == reply["choices"][0]["token_ids"]


def test_processes_that_lack_memory_shard_and_recompute_and_resume_what_one_began(gpt_oss, tmp_path):
    long = {"steps_a": 3, "steps_b": 14, "steps_c": 3, "checkpoint_every": 5}
    expected = jobs.distil(jobs.distillation(tmp_path / "whole", *gpt_oss, **long))
    least = least_memory(tmp_path, gpt_oss, processes=2, **long)
    kill_after(jobs.distillation(tmp_path, *gpt_oss, **long), 5)
    job = jobs.distillation(tmp_path, *gpt_oss, memory_mib=least, **long)
    kill_after(job, 10, processes=2)
    assert any(event.get("text", "").startswith("resuming after step") for event in finish(job, 2))
    report = jobs.report_of(job)
    assert report["hardware"]["sharded"] and report["hardware"]["recompute"]
    assert numbers(report) == pytest.approx(numbers(expected), rel=1e-4)


def kill_after(job: Path, steps: int, processes: int = 1):
    """Ends a run as a killed ws-host does, by closing its standard input, once it has a checkpoint that far."""
    with jobs.start("distill", job, "--exit-with-stdin", processes=processes, stdin=subprocess.PIPE) as process:
        report = job.parent / "out/report.json"
        eventually(lambda: report.exists() and len(jobs.report_of(job)["steps"]) >= steps, "a checkpoint")
        process.stdin.close()
        assert process.wait() == 1 and not jobs.report_of(job)["finished"]


def test_a_killed_run_resumes_to_the_bytes_of_an_unbroken_one(gpt_oss, tmp_path):
    long = {"steps_a": 14, "steps_b": 8, "steps_c": 8, "checkpoint_every": 3, "curve_every": 7, "start": "teacher"}
    whole, broken = (jobs.distillation(tmp_path / name, *gpt_oss, **long) for name in ("whole", "broken"))
    for steps in (3, 17):
        kill_after(broken, steps)
    for job in (whole, broken):
        finish(job, 1)
    assert len({(job.parent / "out/phase-c/model.safetensors").read_bytes() for job in (whole, broken)}) == 1
    assert jobs.report_of(broken) | {"training_seconds": 0} == jobs.report_of(whole) | {"training_seconds": 0}


def test_recomputed_activations_and_small_blocks_of_logits_change_no_loss(gpt_oss, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CPU_BLOCK", 7000)
    with pytest.raises(Refusal) as refusal:
        jobs.distil(jobs.distillation(tmp_path, *gpt_oss, memory_mib=1))
    least = int(re.search(r"needs (\d+)", str(refusal.value))[1])
    report = jobs.distil(jobs.distillation(tmp_path, *gpt_oss, memory_mib=least))
    assert report["hardware"]["recompute"] and not jobs.report_of(alone)["hardware"]["recompute"]
    assert numbers(report) == pytest.approx(numbers(jobs.report_of(alone)), rel=1e-4)


def test_in_bf16_the_losses_stay_close(gpt_oss, tmp_path):
    found, exact = (
        jobs.distil(jobs.distillation(tmp_path / precision, *gpt_oss, start="teacher", precision=precision))
        for precision in ("bf16", "f32")
    )
    losses = [[step["loss"] for step in report["steps"]] for report in (found, exact)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.03)


def test_compiled_mixers_get_the_eager_gradients_in_bf16(tiny_llama, lively_students, tmp_path, monkeypatch):
    # This backend traces both passes as the default does, and then runs PyTorch's own kernels.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    flags = PHASE_A | {"steps_a": 1, "align_share": 1, "context": 72, "precision": "bf16"}

    def first_moments(compiled: bool) -> np.ndarray:
        folder = tmp_path / str(compiled)
        jobs.distil(jobs.distillation(folder, tiny_llama, lively_students["llama"], compile=compiled, **flags))
        content = (folder / "out/checkpoint.bin").read_bytes()
        start = checkpoint.PREFIX.size + checkpoint.PREFIX.unpack_from(content)[2]
        ends = np.cumsum([3 * count for _, count in json.loads(content[checkpoint.PREFIX.size : start])["tensors"]])
        return np.hstack(
            [part.reshape(3, -1)[1] for part in np.split(np.frombuffer(content[start:], "<f4"), ends[:-1])]
        )

    found, expected = first_moments(True), first_moments(False)
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_the_estimate_of_a_layers_memory_is_near_what_autograd_keeps(lively_students, family, dtype):
    student, world = Folder(lively_students[family]).load(CPU, dtype), World(Hardware("cpu", None, None))
    world.dtype = dtype

    def kept_bytes(layer, count: int) -> int:
        kept, residual = {}, torch.randn(1, count, student.spec.hidden_size, requires_grad=True)

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None), world.autocast():
            layer.requires_grad_()(residual, student.model.frame(count), None)
        return sum(storage.nbytes() for storage in kept.values())

    for layer, mechanism in zip(student.model.layers[:2], ["tpa", "kda"], strict=True):
        found = (kept_bytes(layer, 128) - kept_bytes(layer, 64)) / 64
        assert 0.95 < memory.layer_bytes(student.spec, mechanism, dtype.itemsize) / found < 1.3, mechanism


def test_experts_stay_the_teachers_mxfp4_until_they_are_trained(gpt_oss, alone):
    teacher, out = load_file(gpt_oss[0] / "model.safetensors"), alone.parent / "out"
    before, after = (load_file(out / f"phase-{phase}/model.safetensors") for phase in "ab")
    experts = [name for name in teacher if ".experts." in name]
    assert {name for name in before if ".experts." in name} == set(experts)
    assert all(torch.equal(before[name], teacher[name]) for name in experts)
    assert config_of(out / "phase-a")["quantization_config"] == {"quant_method": "mxfp4"}
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    assert "quantization_config" not in config_of(out / "phase-b")


def test_a_student_whose_experts_were_trained_keeps_them(gpt_oss, alone, tmp_path):
    earlier = alone.parent / "out/phase-c"
    jobs.distil(jobs.distillation(tmp_path, gpt_oss[0], earlier, **PHASE_A))
    changed = differing(tensors_of(earlier), tensors_of(tmp_path / "out/phase-a"))
    assert changed and all(".self_attn." in name for name in changed)


def test_a_teacher_in_f32_gives_the_same_losses(gpt_oss, alone, tmp_path):
    tensors = {name: tensor.contiguous() for name, tensor in tiny.gpt_oss().model.state_dict().items()}
    teacher = edited(gpt_oss[0], tmp_path / "teacher", tensors)
    found = jobs.distil(jobs.distillation(tmp_path, teacher, gpt_oss[1]))
    assert numbers(found) == pytest.approx(numbers(jobs.report_of(alone)), rel=1e-4)


def test_a_large_student_is_written_in_several_files(gpt_oss, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 500_000)
    jobs.distil(jobs.distillation(tmp_path, *gpt_oss, **PHASE_A))
    folder = tmp_path / "out/phase-a"
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    assert_matches(serve(folder, EXACT), model, random_prompt(20))


def test_the_samples_are_what_the_folder_serves(alone, serve):
    folder = alone.parent / "out/phase-c"
    server, tokenizer = serve(folder, EXACT), Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts, samples = json.loads(alone.read_text())["prompts"], jobs.report_of(alone)["stages"][-1]["samples"]
    for prompt, sample in zip(prompts, samples, strict=True):
        reply = server.complete(prompt["tokens"], max_tokens=3, return_token_ids=True)["choices"][0]["token_ids"]
        assert sample == {"prompt": prompt["text"], "reply": tokenizer.decode(reply, skip_special_tokens=False)}


def test_the_control_ignores_context(gpt_oss, serve, tmp_path):
    assert (
        "only a control"
        in jobs.distil(jobs.distillation(tmp_path, *gpt_oss, cut_mixing=True, start="teacher"))["control"]
    )
    server = serve(tmp_path / "out/phase-c", EXACT)
    first, second = (score(server, [*random_prompt(length), 17, 23]).logprobs[-1] for length in (3, 40))
    assert first == pytest.approx(second, abs=1e-4)


def many_heads() -> tiny.Tiny:
    """A teacher with twice the KV heads that TPA's ranks can hold, of which half write nothing."""
    source = tiny.llama(heads=16, kv_heads=8)
    source.model.model.layers[0].self_attn.o_proj.weight.view(64, 8, -1)[:, [0, 3, 4, 6]] = 0
    return source


@pytest.mark.parametrize("make", [tiny.gpt_oss, tiny.qwen2, many_heads])
def test_tpa_starts_as_the_teachers_attention_where_the_input_has_a_constant_part(tmp_path, make):
    source = make()
    embedding = source.model.get_input_embeddings().weight
    embedding[:, 1:] = torch.nn.functional.normalize(embedding[:, 1:], dim=1)
    embedding[:, 0] = 1
    folder = source.save(tmp_path / "teacher")
    teacher, student = (Folder(own).load(CPU, torch.float32) for own in (folder, init(folder, tmp_path / "student")))
    tokens = torch.tensor([random_prompt(100, seed) for seed in range(8)])

    def error() -> float:
        hidden = teacher.model.layers[0].input_layernorm(teacher.model.embed(tokens))
        theirs, own = (side.model.layers[0].self_attn(hidden, side.model.frame(100)) for side in (teacher, student))
        return ((own - theirs).square().sum() / theirs.square().sum()).item()

    assert error() > 0.1
    transplant.transplant(teacher, student, tokens, World(Hardware("cpu", None, None)))
    assert error() < 1e-4


def test_by_default_only_an_untrained_student_starts_from_the_teacher(tiny_llama, fresh_students, tmp_path):
    def first_loss(student: Path, start: str | None) -> float:
        job = jobs.distillation(tmp_path / f"{student.name}-{start}", tiny_llama, student, start=start, **PHASE_A)
        return jobs.distil(job)["steps"][0]["loss"]

    fresh = fresh_students["llama"]
    trained = enlivened(fresh, tmp_path / "trained")
    assert first_loss(fresh, None) == first_loss(fresh, "teacher") < first_loss(fresh, "student")
    assert first_loss(trained, None) == first_loss(trained, "student") != first_loss(trained, "teacher")


def test_alignment_boosts_every_mixer_but_a_copy_of_the_teachers_attention(tiny_llama, fresh_students, tmp_path):
    def trained(start: str, boost: int) -> dict:
        folder, flags = tmp_path / f"{start}-{boost}", PHASE_A | {"align_share": 1, "align_boost": boost, "steps_a": 1}
        jobs.distil(jobs.distillation(folder, tiny_llama, fresh_students["llama"], start=start, **flags))
        return tensors_of(folder / "out/phase-a")

    for start, layers in [("teacher", "1235"), ("student", "012345")]:
        assert {name.split(".")[2] for name in differing(trained(start, 1), trained(start, 8))} == set(layers)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "expected a job of version 1, found 2"),
        ({"batch": "two"}, 'job.settings.batch: expected int, found "two"'),
        ({"start": "both"}, "job.settings.start: expected teacher or student"),
        ({"speed": 3}, "job.speed is unknown"),
        ({"data": "none.bin"}, "cannot read .*none.bin: No such file"),
        ({"device": "tpu"}, "--device: expected auto, cpu, cuda or cuda:N, found tpu"),
        ({"device": "cuda:99"}, "--device cuda:99: expected 100 or more GPUs, and PyTorch finds"),
        ({"shard": True}, "--shard: expected two or more --processes"),
        ({"memory_mib": 1}, "for the optimiser"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_anything_is_written(gpt_oss, tmp_path, change, complaint):
    with pytest.raises(Refusal, match=complaint):
        jobs.distil(jobs.distillation(tmp_path, *gpt_oss, **change))
    assert not (tmp_path / "out").exists()


def test_a_batch_that_the_processes_cannot_share_is_refused(gpt_oss, tmp_path):
    job = jobs.distillation(tmp_path, *gpt_oss, long_batch=3)
    with jobs.start("distill", job, processes=2, stderr=subprocess.DEVNULL) as process:
        error = json.loads(process.stdout.readline())
    assert error == {"event": "error", "text": "--long-batch: expected a multiple of the 2 processes, found 3"}
    assert process.returncode == 1


def test_a_student_that_lacks_a_tensor_is_refused_by_its_name(gpt_oss, tmp_path):
    tensors = tensors_of(gpt_oss[1])
    del tensors["model.layers.1.self_attn.b_proj.weight"]
    with pytest.raises(Refusal, match="tensor `model.layers.1.self_attn.b_proj.weight` is missing"):
        jobs.distil(jobs.distillation(tmp_path, gpt_oss[0], edited(gpt_oss[1], tmp_path / "student", tensors)))


def test_a_checkpoint_that_is_damaged_or_another_runs_is_refused(gpt_oss, alone, tmp_path):
    saved, path = (alone.parent / "out/checkpoint.bin").read_bytes(), tmp_path / "out/checkpoint.bin"
    path.parent.mkdir()
    for content, change, complaint in [
        (saved, {"seed": 4}, "--seed was 0 and is now 4"),
        (saved, {"cut_mixing": True}, "its tensors are not this student's"),
        (saved[:-1], {}, "the file is cut short"),
        (saved[:8] + b"\x07" + saved[9:], {}, "expected format version 1, found 7"),
        (saved[:20] + b"?" + saved[21:], {}, "its header is damaged"),
        (b"Something else altogether.", {}, "it is not a checkpoint of a distillation"),
    ]:
        path.write_bytes(content)
        with pytest.raises(Refusal, match=f"cannot resume from .*checkpoint.bin: {complaint}"):
            jobs.distil(jobs.distillation(tmp_path, *gpt_oss, **change))
        assert path.read_bytes() == content


def test_a_run_that_diverges_says_so(gpt_oss, tmp_path):
    with pytest.raises(Refusal, match="training diverged at step 2; lower the learning rates"):
        jobs.distil(jobs.distillation(tmp_path, *gpt_oss, output_rate=np.finfo("f4").max.item() / 100, steps_a=4))
