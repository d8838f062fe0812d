"""What `student init` copies, what it draws, and what it says in config.json."""

import math

import pytest
import torch
from folders import config_of, differing, export, init, tensors_of
from reference import load_student
from safetensors.torch import load_file
from torch.nn.functional import softplus
from transformers import AutoModelForCausalLM

from models.scoring import EXACT, assert_matches, random_prompt
from support import gguf_files, run, tiny

SLIDING, FULL = "sliding_attention", "full_attention"
# Rounding to BF16 may carry a number this far past its bound.
SLACK = 1 + 2**-8


@pytest.fixture(scope="module", params=["gpt_oss", "llama"])
def family(request) -> str:
    return request.param


@pytest.fixture(scope="module")
def teacher(family) -> tiny.Tiny:
    return getattr(tiny, family)()


@pytest.fixture(scope="module")
def tensors(fresh_students, family) -> dict[str, torch.Tensor]:
    return tensors_of(fresh_students[family])


def is_copied(name: str) -> bool:
    if ".self_attn." not in name:
        return True
    return int(name.split(".")[2]) % 4 == 0 and (".o_proj." in name or name.endswith(".sinks"))


def fresh(tensors: dict, *endings: str) -> list[torch.Tensor]:
    found = [tensor.float() for name, tensor in tensors.items() if name.endswith(endings) and not is_copied(name)]
    assert found
    return found


def assert_uniform(values: torch.Tensor, low: float, high: float, slack: float):
    """Within the bounds, and by the Kolmogorov-Smirnov distance level between them."""
    assert low - slack <= values.min() and values.max() <= high + slack
    shares = (values.flatten().sort().values - low) / (high - low)
    assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 2.5 / len(shares) ** 0.5 + 0.005


def test_exactly_the_shared_tensors_are_the_teachers(tensors, teacher):
    taught = dict(teacher.model.named_parameters())
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert tensors.keys() - differing(tensors, taught) == set(filter(is_copied, taught))


def test_the_config_lists_mechanisms_beside_the_mask_schedule(fresh_students, family):
    config = config_of(fresh_students[family])
    count = config["num_hidden_layers"]
    expected = {
        "model_type": "ws_student",
        "teacher_model_type": family,
        "student_format_version": 1,
        "layer_mechanisms": (["tpa", "kda", "kda", "kda"] * 2)[:count],
        "layer_types": [SLIDING, FULL] * 2 if family == "gpt_oss" else [SLIDING] * count,
        "sliding_window": 128,
        "tpa_q_rank": 32,
        "tpa_k_rank": 4,
        "tpa_v_rank": 4,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": family == "llama",
        "quantization_config": {"quant_method": "mxfp4"} if family == "gpt_oss" else None,
    }
    assert {key: config.get(key) for key in expected} == expected
    assert "architectures" not in config


def test_mxfp4_experts_are_kept_as_they_are_from_either_format(fresh_students, tiny_gpt_oss, tmp_path):
    packed = {name: own for name, own in load_file(tiny_gpt_oss / "model.safetensors").items() if ".experts." in name}
    from_gguf = init(gguf_files.write(tiny.gpt_oss(), tmp_path / "tiny.gguf"), tmp_path / "student")
    for student in (fresh_students["gpt_oss"], from_gguf):
        stored = {name: own for name, own in load_file(student / "model.safetensors").items() if ".experts." in name}
        assert not differing(stored, packed)


def test_transformers_runs_the_folder_as_the_server_does(fresh_students, family, serve):
    model = AutoModelForCausalLM.from_pretrained(fresh_students[family], trust_remote_code=True, dtype=torch.float32)
    assert_matches(serve(fresh_students[family], EXACT), model, random_prompt(140))


def test_tpa_layers_can_be_given_full_attention(tiny_llama, tmp_path):
    student = init(tiny_llama, tmp_path / "student", "--tpa-attention", "full")
    assert config_of(student)["layer_types"] == [FULL, SLIDING, SLIDING, SLIDING, FULL, SLIDING]


def test_tpa_factors_are_xavier_uniform(tensors):
    for factor in fresh(tensors, *(f"W_{side}_{part}.weight" for side in "AB" for part in "qkv")):
        bound = math.sqrt(6 / sum(factor.shape))
        assert_uniform(factor, -bound, bound, bound * (SLACK - 1))


def test_kda_projections_are_normal(tensors):
    weights = fresh(tensors, "_proj.weight")
    for weight in weights:
        assert weight.std().item() == pytest.approx(0.02, rel=4 / weight.numel() ** 0.5)
    pooled = torch.cat([weight.flatten() for weight in weights]) / 0.02
    assert_uniform(torch.special.ndtr(pooled), 0, 1, 0)


def test_kda_dynamics_start_within_their_ranges(tensors):
    assert_uniform(torch.cat(fresh(tensors, "conv1d.weight")), -0.5, 0.5, 0)
    assert_uniform(torch.cat(fresh(tensors, "A_log")).exp(), 1, 16, 0.2)
    assert_uniform(softplus(torch.cat(fresh(tensors, "dt_bias"))).log(), math.log(1e-3), math.log(0.1), 0.02)
    assert (torch.cat(fresh(tensors, "o_norm.weight")) == 1).all()


def test_no_drawn_row_repeats_another(tensors):
    rows = [tuple(row[:16].tolist()) for weight in fresh(tensors, "_proj.weight", "_q.weight") for row in weight]
    assert len(set(rows)) == len(rows)


def test_the_seed_decides_the_drawn_tensors_and_the_threads_do_not(tensors, family, request, tmp_path):
    source = request.getfixturevalue(f"tiny_{family}")
    for threads in ["1", "5"]:
        flags = ["--teacher", source, "--out", tmp_path / threads, "--seed", 0]
        assert run("student", "init", *flags, env={"RAYON_NUM_THREADS": threads}).returncode == 0
        assert not differing(tensors_of(tmp_path / threads), tensors)
    drawn = {name for name in tensors if not is_copied(name) and not name.endswith("o_norm.weight")}
    assert differing(tensors_of(init(source, tmp_path / "other", "--seed", 1)), tensors) == drawn


def test_the_teachers_format_makes_no_difference(fresh_students, tensors, teacher, family, request, tmp_path):
    from_export = init(export(request.getfixturevalue(f"tiny_{family}"), tmp_path / "bf16"), tmp_path / "of-export")
    assert not differing(tensors_of(from_export), tensors)
    unpacked = {"quantization_config": None}
    assert config_of(from_export) | unpacked == config_of(fresh_students[family]) | unpacked
    from_gguf = init(gguf_files.write(teacher, tmp_path / "tiny.gguf"), tmp_path / "of-gguf")
    assert not differing(tensors_of(from_gguf), tensors)


@pytest.mark.parametrize("teacher_family", ["gpt_oss", "llama", "qwen2", "phi3"])
def test_a_student_of_a_gguf_is_served_as_it_is_written(serve, tmp_path, teacher_family):
    source = gguf_files.write(getattr(tiny, teacher_family)(), tmp_path / "tiny.gguf")
    student = init(source, tmp_path / "student")
    assert_matches(serve(student, EXACT), load_student(student), random_prompt(140), generate=10)


def test_full_attention_in_a_teachers_schedule_does_not_reach_tpa(tiny_qwen2, tmp_path):
    assert config_of(tiny_qwen2)["layer_types"] == [FULL] * 2
    assert config_of(init(tiny_qwen2, tmp_path / "student"))["layer_types"] == [SLIDING] * 2
