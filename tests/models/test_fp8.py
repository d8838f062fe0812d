"""FP8 folders, against PyTorch's own E4M3."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from scoring import EXACT, assert_close, assert_matches, random_prompt

from support import families, run, tiny

QUERY = "model.layers.0.self_attn.q_proj.weight"


def save_fp8(folder, tile, exponents=False, edit=None):
    """Writes a folder, and returns the model with the weights that it holds. No `tile` means one scale a matrix."""
    source = tiny.qwen2()
    file = source.save(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    generator = torch.Generator().manual_seed(3)
    for name, weight in source.model.named_parameters():
        if not name.endswith("_proj.weight"):
            continue
        (rows, columns), (height, width) = weight.shape, tile or weight.shape
        # Tiles get scales far apart, so that taking a neighbour's shows.
        spread = 1 + 7 * torch.rand(-(-rows // height), -(-columns // width), generator=generator)
        scales = weight.abs().max() / 440 * spread
        if exponents:
            scales = scales.log2().ceil().exp2()
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
        tensors[name] = (weight / each).to(torch.float8_e4m3fn)
        weight.copy_(tensors[name].float() * each)
        stored = scales.to(torch.float8_e8m0fnu) if exponents else scales
        tensors[f"{name}_scale_inv"] = stored if tile else stored.reshape(())
        if not tile:
            tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": tile}
    if edit:
        edit(tensors, config)
    save_file(tensors, file)
    (folder / "config.json").write_text(json.dumps(config))
    return source.model


@pytest.mark.parametrize(("tile", "exponents"), [([128, 128], False), ([16, 32], True), (None, False)])
def test_the_logprobs_are_those_of_the_dequantised_weights(serve, tmp_path, tile, exponents):
    reference = save_fp8(tmp_path / "model", tile, exponents)
    server = serve(tmp_path / "model", EXACT)
    assert_matches(server, reference, random_prompt(30), generate=4)
    assert server.get("/health")["quant_kind"] == "FP8"


def test_scales_may_have_vllms_names(serve, tmp_path):
    def rename(tensors, _):
        for name in list(tensors):
            tensors[name.removesuffix("_inv").replace("activation_scale", "input_scale")] = tensors.pop(name)
        tensors["model.layers.0.self_attn.kv_scale"] = torch.tensor(0.5)

    reference = save_fp8(tmp_path / "model", None, edit=rename)
    assert_matches(serve(tmp_path / "model", EXACT), reference, random_prompt(30))


def test_fp8_in_the_part_that_serves_images_is_not_read(serve, tmp_path):
    source = families.ministral3_multimodal()
    folder = families.save(source, tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "multi_modal_projector.linear_1.weight"
    assert tensors[name].shape[1] % 32
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor(1.0)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches(serve(folder, EXACT), source.model, random_prompt(30))


@pytest.mark.parametrize("settings", [{}, {"model.quantize": "Q8_0"}], ids=["as-stored", "quantised"])
def test_the_default_precision_stays_close(serve, tmp_path, settings):
    reference = save_fp8(tmp_path / "model", [128, 128])
    assert_close(serve(tmp_path / "model", settings), reference, random_prompt(30), generate=4)


EDITS = {
    "no-scales": (lambda tensors, _: tensors.pop(f"{QUERY}_scale_inv"), "_scale_inv` is missing"),
    "nan-weight": (lambda tensors, _: tensors[QUERY].view(torch.uint8)[5].fill_(0xFF), "found NaN"),
    "infinite-scale": (lambda tensors, _: tensors[f"{QUERY}_scale_inv"].fill_(torch.inf), "found inf"),
    "other-tiles": (lambda _, config: config["quantization_config"].update(weight_block_size=[32, 32]), "fit tiles"),
    "empty-tiles": (lambda _, config: config["quantization_config"].update(weight_block_size=[0, 0]), "block_size"),
    "undeclared": (lambda _, config: config.pop("quantization_config"), "is not fp8"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_bad_folder_is_refused_with_the_cause(tmp_path, name):
    edit, cause = EDITS[name]
    folder = tmp_path / "model"
    save_fp8(folder, [128, 128], edit=edit)
    done = run("serve", "--port", 0, "--device", "cpu", "--model", folder, "--data", tmp_path / "data", timeout=60)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
