"""A control vector steers as it does in llama.cpp, whichever of the two wrote it."""

import shutil

import gguf
import numpy as np
import pytest
from hooked import logprobs_under, scored, steer
from transformers import AutoTokenizer

from models.scoring import EXACT, EXACT_TOLERANCE, random_prompt, token_id
from support.llama_cpp import LLAMA_SERVER, converted, llama_server
from support.server import eventually, run

# In nats. llama.cpp rounds activations to 16 bits for a product with F16 weights.
LLAMA_TOLERANCE = 0.02


def write_control_vector(path, directions: dict[int, np.ndarray]):
    """As repeng does."""
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(directions))
    for layer, direction in directions.items():
        writer.add_tensor(f"direction.{layer}", direction.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def assets(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests") / "steer.assets"
    folder.mkdir()
    random = np.random.default_rng(0)
    write_control_vector(folder / "theirs.gguf", {layer: random.normal(size=576) for layer in (1, 9, 10, 28)})
    (glad := folder.parent / "glad.txt").write_text("What a lovely day.\nI am delighted.\nThis is wonderful.\n")
    (sad := folder.parent / "sad.txt").write_text("What a dreadful day.\nI am miserable.\nThis is awful.\n")
    examples = ["--positive", glad, "--negative", sad, "--layers", "12,16"]
    result = run("direction", "--model", smollm2, "--device", "cpu", *examples, "--out", folder / "ours.gguf")
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.skipif(not LLAMA_SERVER.exists(), reason="llama.cpp is not installed")
@pytest.mark.parametrize(("name", "scale"), [("theirs.gguf", 0.5), ("ours.gguf", -2)])
def test_the_logprobs_are_llama_cpps(serve, smollm2, assets, name, scale):
    model = converted(smollm2, "F16")
    prompt = AutoTokenizer.from_pretrained(smollm2).encode("I missed the ferry this morning, and I feel")
    with llama_server(model, "--control-vector-scaled", f"{assets / name}:{scale}") as client:
        body = {"prompt": prompt, "n_predict": 6, "temperature": 0, "n_probs": 5}
        steps = client.post("/completion", json=body).json()["completion_probabilities"]
    assert len(steps) == 6

    server = serve(model, EXACT, guests=[assets])

    def error(controller) -> float:
        tokens = prompt + [step["id"] for step in steps]
        options = {"return_tokens_as_token_ids": True, "extra": {"controller": controller}}
        reply = server.complete(tokens, echo=True, max_tokens=0, logprobs=20, **options)
        tops = reply["choices"][0]["logprobs"]["top_logprobs"][-6:]
        ours = [{token_id(name): value for name, value in top.items()} for top in tops]
        pairs = zip(ours, steps, strict=True)
        return max(abs(top.get(it["id"], -99) - it["logprob"]) for top, step in pairs for it in step["top_logprobs"])

    assert error(steer(asset=name, scale=scale)) < LLAMA_TOLERANCE < error([]) / 10


def test_the_gguf_package_reads_ours_and_layers_picks_from_it(real, assets):
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(assets / "ours.gguf").tensors}
    assert sorted(tensors) == ["direction.12", "direction.16"]
    shutil.copytree(assets, real.server.guests_dir / assets.name)
    prompt, controller = random_prompt(8), steer(asset="ours.gguf", layers=[16])
    eventually(
        lambda: (
            real.server.post("/v1/completions", prompt="a", max_tokens=1, extra={"controller": controller}).is_success
        ),
        "the assets",
    )
    ((tokens, found),) = scored(real.server, prompt, controller, generate=2)
    edit = (16, "resid_post", lambda x: x + x.new_tensor(tensors["direction.16"]))
    np.testing.assert_allclose(found, logprobs_under(real.reference, tokens, edit), atol=EXACT_TOLERANCE, rtol=0)
