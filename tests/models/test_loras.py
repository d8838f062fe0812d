"""LoRAs against `peft`: their arithmetic, what they may share, reloading, and bad folders."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file, save_file
from scoring import EXACT, EXACT_TOLERANCE, assert_matches, random_prompt, reference_logprobs

from memory.remembering import FACTS, QUESTION, recalled, tell
from support import Server, families, gguf_files, tiny
from support.server import eventually, read_events

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROMPT = random_prompt(70)
SAMPLED = {"max_tokens": 8, "logprobs": 1, "temperature": 1, "seed": 5, "ignore_eos": True}


@cache
def source(family: str):
    return (getattr(tiny, family, None) or getattr(families, family))()


def write_lora(family: str, folder, seed: int = 0, **options):
    """Saves a random LoRA, and returns the model with it applied."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = peft.get_peft_model(copy.deepcopy(source(family).model), peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def with_loras(**folders) -> dict:
    return {"model": {"name": "base", "loras": {name: str(folder) for name, folder in folders.items()}}}


def named(server, name: str):
    return SimpleNamespace(complete=partial(server.complete, model=name))


def sample(server, name: str, **fields) -> dict:
    return server.complete(PROMPT, model=name, **SAMPLED | fields)


def logprobs(reply: dict) -> list[float]:
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def cached(reply: dict) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def edit_settings(folder, **changes):
    (folder / SETTINGS).write_text(json.dumps(json.loads((folder / SETTINGS).read_text()) | changes))


def edit_weights(folder, changes: dict):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


# For each bad folder: how a good one is spoilt, and what the error must say.
BAD = {
    "dora": (partial(edit_settings, use_dora=True), "`use_dora`"),
    "saved": (partial(edit_settings, modules_to_save=["lm_head"]), "`modules_to_save`"),
    "bias": (partial(edit_settings, bias="all"), "`bias`"),
    "ranks": (partial(edit_settings, rank_pattern={"q_proj": 2}), "`rank_pattern`"),
    "alphas": (partial(edit_settings, alpha_pattern={"q_proj": 2}), "`alpha_pattern`"),
    "experts": (partial(edit_settings, target_parameters=["mlp.experts.down_proj"]), "`target_parameters`"),
    "pissa": (partial(edit_settings, init_lora_weights="pissa"), "`init_lora_weights`"),
    "unknown": (partial(edit_settings, use_next_variant=True), "`use_next_variant`"),
    "ia3": (partial(edit_settings, peft_type="IA3"), "`peft_type`"),
    "zero": (partial(edit_settings, r=0), "`r`"),
    "rank": (partial(edit_settings, r=5), "expected shape"),
    "huge": (partial(edit_settings, r=2**60), "should be 1 to 1024"),
    "alpha": (partial(edit_settings, lora_alpha=1e300), "`lora_alpha`"),
    "head": (partial(edit_weights, changes={"base_model.model.lm_head.lora_A.weight": torch.ones(4, 8)}), "lm_head"),
    "shape": (partial(edit_weights, changes={f"{QUERY}.lora_B.weight": torch.ones(3, 4)}), "found [3, 4]"),
    "half": (partial(edit_weights, changes={f"{QUERY}.lora_B.weight": None}), "lora_B.weight` is missing"),
    "empty": (lambda folder: save_file({}, folder / WEIGHTS), "no tensor"),
    "cut": (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "truncated"),
    "text": (lambda folder: (folder / SETTINGS).write_text("{"), "JSON"),
    "absent": (shutil.rmtree, "cannot read"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def references(root):
    """Also writes a folder for each, and the bad ones."""
    source("llama").save(root / "base")
    sparse = {"r": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}
    models = {"one": write_lora("llama", root / "one"), "two": write_lora("llama", root / "two", 1, **sparse)}
    for name, (spoil, _) in BAD.items():
        spoil(shutil.copytree(root / "one", root / name))
    return models | {"base": source("llama").model}


@pytest.fixture(scope="module")
def server(root, references):
    config = with_loras(**{name: root / name for name in ["one", "two", *BAD]})
    with Server(root / "base", EXACT, config=config | {"profiles": {"traced": {"trace": True}}}) as server:
        yield server


def test_each_name_matches_its_own_reference(server, references):
    base = reference_logprobs(references["base"], PROMPT)
    for name, model in references.items():
        assert name == "base" or np.abs(reference_logprobs(model, PROMPT) - base).max() > 0.02
        assert_matches(named(server, name), model, PROMPT, generate=8)


@pytest.mark.parametrize("case", ["llama.gguf", "phi3", "phi3.gguf", "gemma3", "qwen3_moe", "qwen35"])
def test_other_families_and_gguf_files_match(serve, tmp_path, case):
    family = case.removesuffix(".gguf")
    targets = ATTENTION if family in ("qwen3_moe", "qwen35") else "all-linear"
    model = write_lora(family, tmp_path / "lora", target_modules=targets)
    if case == family:
        path = families.save(source(family), tmp_path / "base")
    else:
        path = gguf_files.write(source(family), tmp_path / case, Kind.BF16)
    server = serve(path, EXACT | {"server.max_step_tokens": 50}, config=with_loras(tuned=tmp_path / "lora"))
    assert_matches(named(server, "tuned"), model, PROMPT, generate=8)


@pytest.mark.parametrize("family", ["gemma4_moe", "gemma4_edge"])
def test_gemma_4_matches_in_layers_that_lack_projections_and_beside_experts(serve, tmp_path, family):
    # `all-linear` would take in the router and the per-layer embeddings.
    model = write_lora(family, tmp_path / "lora", target_modules=r".*\.(self_attn|mlp)\.\w+_proj")
    server = serve(families.save(source(family), tmp_path / "base"), EXACT, config=with_loras(tuned=tmp_path / "lora"))
    assert_matches(named(server, "tuned"), model, PROMPT, generate=8)


def test_what_trainers_note_in_the_settings_is_passed_over(serve, root, references, tmp_path):
    folder = shutil.copytree(root / "one", tmp_path / "noted")
    edit_settings(folder, unsloth_training_method="qlora", unsloth_load_in_4bit=True, remarks="second run")
    edit_settings(folder, corda_config={"corda_method": "kpm"}, loftq_config={"loftq_bits": 4})
    assert_matches(named(serve(root / "base", EXACT, config=with_loras(one=folder)), "one"), references["one"], PROMPT)


def test_a_mixed_batch_equals_separate_requests(server):
    names = ["one", "base", "two"] * 2
    alone = [logprobs(sample(server, name, max_tokens=60, cache_salt="alone")) for name in names]
    with ThreadPoolExecutor(len(names)) as pool:
        together = list(pool.map(lambda name: logprobs(sample(server, name, max_tokens=60)), names))
    assert together == alone
    assert len({tuple(reply) for reply in alone}) == 3


def test_a_prefix_is_reused_only_under_the_same_lora(server):
    first = [sample(server, name, cache_salt="prefix") for name in ["base", "one", "two"]]
    again = [sample(server, name, cache_salt="prefix") for name in ["base", "one", "two"]]
    assert [cached(reply) for reply in first + again] == [0, 0, 0, 64, 64, 64]
    assert list(map(logprobs, again)) == list(map(logprobs, first))


def test_choices_that_share_a_prompt_keep_the_lora(server):
    expected = logprobs(sample(server, "one", temperature=0))
    choices = sample(server, "one", temperature=0, n=3, cache_salt="choices")["choices"]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [expected] * 3


def test_the_branches_of_a_search_keep_the_lora(server, references):
    extra = {"controller": {"name": "beam", "options": {"width": 3}}}
    reply = sample(server, "one", temperature=0, return_token_ids=True, extra=extra)
    tokens = reply["choices"][0]["token_ids"]
    expected = reference_logprobs(references["one"], PROMPT + tokens)[np.arange(-len(tokens), 0), tokens]
    assert np.abs(expected - logprobs(reply)).max() < EXACT_TOLERANCE


def test_recalled_text_is_read_under_the_lora(server):
    tell(server, "notes", *FACTS)

    def reply(name: str, **memory) -> list[float]:
        extra = {"memory": {"namespace": "notes", "write": False} | memory, "trace": True}
        found = server.chat(QUESTION, model=name, max_tokens=8, ignore_eos=True, extra=extra)
        assert recalled(found)
        return [step["logprob"] for step in found["extra"]["trace"]["steps"]]

    base, latent = reply("base"), reply("one")
    np.testing.assert_allclose(latent, reply("one", prompt_tokens=1024), atol=EXACT_TOLERANCE, rtol=0)
    assert latent != base


def test_loras_are_listed_take_profiles_and_make_other_names_unknown(server):
    parents = {model["id"]: model.get("parent") for model in server.get("/v1/models")["data"]}
    assert (parents["base"], parents["one"], server.get("/v1/models/two")["parent"]) == (None, "base", "base")
    traced = sample(server, "one:traced")
    assert (traced["model"], logprobs(traced)) == ("one:traced", logprobs(sample(server, "one")))
    for name in ["three", "three:traced", "one:other"]:
        response = server.post("/v1/completions", prompt=PROMPT, model=name)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
        assert server.http.get(f"/v1/models/{name}").status_code == 404


@pytest.mark.parametrize("name", BAD)
def test_a_bad_folder_is_refused_with_its_cause(server, name):
    response = server.post("/v1/completions", prompt=PROMPT, model=name)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "invalid_lora")
    (line,) = [line for line in server.logs().splitlines() if f"the LoRA {name} was not loaded" in line]
    assert BAD[name][1] in line


def test_a_changed_folder_serves_new_requests_and_a_running_one_keeps_its_version(serve, root, references, tmp_path):
    link = tmp_path / "live"
    link.symlink_to(root / "one")
    server = serve(root / "base", EXACT, config=with_loras(live=link))

    def switch(name: str, verdict: str):
        before = server.logs().count(f"the LoRA live was {verdict}")
        (tmp_path / "next").symlink_to(root / name)
        (tmp_path / "next").replace(link)
        eventually(lambda: server.logs().count(f"the LoRA live was {verdict}") > before, "the folder to be read")

    # Long enough to outlast the reload.
    long = SAMPLED | {"max_tokens": 4000}
    expected = logprobs(sample(server, "live", **long))
    with server.open_stream("/v1/completions", prompt=PROMPT, model="live", **long) as response:
        events = read_events(response)
        chunks = [next(events)]
        switch("two", "loaded")
        chunks += [event for event in events if event != "[DONE]"]
    parts = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice.get("logprobs")]
    assert [value for part in parts for value in part["token_logprobs"]] == expected
    assert cached(sample(server, "live")) == 0
    switch("cut", "not loaded")
    assert_matches(named(server, "live"), references["two"], PROMPT)


def test_the_config_adds_and_removes_loras_without_a_restart(serve, root, references, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(with_loras()))
    server = serve(root / "base", EXACT, config=file)
    server.save(file, json.dumps(with_loras(one=root / "one")))
    eventually(lambda: "the LoRA one was loaded" in server.logs(), "the folder to be read")
    server.save(file, json.dumps(with_loras(base=root / "two")))
    assert "`base` is already a name of the model" in server.logs()
    assert_matches(named(server, "one"), references["one"], PROMPT)
    server.save(file, json.dumps(with_loras()))
    assert server.post("/v1/completions", prompt=PROMPT, model="one").status_code == 404
