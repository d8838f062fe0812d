"""Making, reading and editing the folders that `ws-host student` writes."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import run
from ws_train.model.mxfp4 import dequantize


def _written(out: Path, *args) -> Path:
    done = run("student", *args, "--out", out)
    assert done.returncode == 0, done.stderr
    return out


def export(model: Path, out: Path) -> Path:
    return _written(out, "export-bf16", "--model", model)


def init(teacher: Path, out: Path, *flags) -> Path:
    return _written(out, "init", "--teacher", teacher, *flags)


def config_of(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder: Path) -> dict[str, torch.Tensor]:
    """With any MXFP4 experts unpacked to BF16."""
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for stack in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{stack}_blocks"), tensors.pop(f"{stack}_scales")
        tensors[stack] = dequantize(blocks, scales, torch.bfloat16).mT.contiguous()
    return tensors


def differing(first: dict, second: dict) -> set[str]:
    """The tensors that only one has, or that are not equal."""
    same = {name for name in first.keys() & second.keys() if torch.equal(first[name].float(), second[name].float())}
    return (first.keys() | second.keys()) - same


def edited(folder: Path, out: Path, tensors: dict | None = None, **fields) -> Path:
    """A copy with other tensors, which are unpacked, or other fields in its config.json."""
    shutil.copytree(folder, out)
    config = config_of(folder)
    if tensors is not None:
        save_file(tensors, out / "model.safetensors", {"format": "pt"})
        config.pop("quantization_config", None)
    (out / "config.json").write_text(json.dumps(config | fields))
    return out


def _redrawn(name: str, tensor: torch.Tensor, config: dict, generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(tensor.shape, generator=generator)
    if ".W_A_" in name:
        # Makes up for the division by the rank, so that scores are far from level.
        return 1.2 * noise * (len(tensor) / config["num_attention_heads"] / tensor.shape[-1]) ** 0.5
    if name.endswith("dt_bias"):
        # Memories then last from about one token to some hundreds.
        return 2 * noise - 4.5
    if name.endswith(("A_log", "conv1d.weight")):
        return 0.6 * noise
    if name.endswith("o_norm.weight"):
        return 1 + 0.2 * noise
    return noise / tensor.shape[-1] ** 0.5


def enlivened(folder: Path, out: Path) -> Path:
    """A copy whose TPA and KDA tensors are large enough for every one of them to move the logprobs."""
    generator, config, tensors = torch.Generator().manual_seed(3), config_of(folder), tensors_of(folder)
    for name in sorted(tensors):
        if ".self_attn." in name and not name.endswith(("sinks", ".bias")):
            tensors[name] = _redrawn(name, tensors[name], config, generator).to(torch.bfloat16)
    return edited(folder, out, tensors)
