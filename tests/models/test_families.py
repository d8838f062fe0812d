"""Tiny random Qwen3, Mistral, Phi and Gemma checkpoints against transformers, from folders and llama.cpp's GGUF."""

import json
import shutil

import pytest
from safetensors.torch import save_file
from scoring import EXACT, EXACT_TOLERANCE, assert_close, assert_deterministic, assert_matches, random_prompt
from tokenizers import Tokenizer

from memory.remembering import FACTS, QUESTION, recalled, tell, user
from support import families, run
from support.families import source
from support.llama_cpp import convert_tiny

CONVERTED = ["qwen3", "qwen3_moe", "mistral_unwindowed", "ministral3_multimodal"]
CONVERTED += ["phi3_windowed", "phi35", "phi4_mini", "gemma3", "qwen35", "qwen35_moe", "qwen35_multimodal"]
# GGUF would lose these models' windows or their scale of scores.
FOLDERS_ONLY = ["qwen3_windowed", "mistral", "ministral", "gemma3_multimodal"]
CHUNKED = EXACT | {"server.max_step_tokens": 100}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder that holds NAME and NAME.gguf."""
    root = tmp_path_factory.mktemp("families")
    for name in CONVERTED + FOLDERS_ONLY:
        families.save(source(name), root / name)
    pre = {name: getattr(source(name).vocabulary, "pre", "default") for name in CONVERTED}
    convert_tiny([(root / name, root / f"{name}.gguf", pre[name]) for name in CONVERTED])
    return root


@pytest.mark.parametrize("file", [*CONVERTED, *FOLDERS_ONLY, *(f"{name}.gguf" for name in CONVERTED)])
def test_prefill_and_decode_match_past_the_window_with_layers_hooked(serve, models, file):
    server = serve(models / file, CHUNKED)
    assert_matches(server, source(file.removesuffix(".gguf")).model, random_prompt(250), generate=20)
    assert server.get("/health")["hooks"]["layers"]


@pytest.mark.parametrize("name", ["qwen3_moe", "phi4_mini", "gemma3", "qwen35"])
def test_the_default_precision_stays_close(serve, models, name):
    assert_close(serve(models / name), source(name).model, random_prompt(200), generate=20)


@pytest.mark.parametrize("file", ["phi35", "phi4_mini.gguf"])
def test_longrope_takes_its_short_factors_within_the_original_context(serve, models, file):
    server = serve(models / file, CHUNKED | {"model.context_length": families.ORIGINAL})
    assert_matches(server, source(file.removesuffix(".gguf")).model, random_prompt(110), generate=10)
    advice = f"model.context_length: {families.ORIGINAL} gives the short"
    assert advice in serve(models / file).logs() and advice not in server.logs()


def test_a_context_within_the_window_lets_every_layer_take_virtual_kv(serve, models):
    settings = EXACT | {"model.context_length": families.WINDOW, "recall.layers": [0, 1]}
    server = serve(models / "phi3_windowed", settings)
    assert_matches(server, source("phi3_windowed").model, random_prompt(36), generate=10)


def test_experts_that_a_folder_stacks_in_two_tensors_match(serve, models, tmp_path):
    folder, model = shutil.copytree(models / "qwen35_moe", tmp_path / "stacked"), source("qwen35_moe").model
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    save_file(model.state_dict(), folder / "model.safetensors")
    assert_matches(serve(folder, EXACT), model, random_prompt(40))


def test_delta_layers_give_the_same_bits_in_a_batch_in_small_steps_and_from_the_prefix_cache(serve, models):
    assert_deterministic(serve, models / "qwen35", EXACT)


def test_a_delta_models_full_layers_read_text_that_is_encoded_over_several_steps(serve, models):
    def logprobs(step_tokens: int, recall: bool):
        steps = {"server.max_concurrency": 7, "server.max_step_tokens": step_tokens}
        server = serve(models / "qwen35", EXACT | steps | {"recall.layers": [3]})
        assert server.get("/health")["hooks"]["layers"] == [3]
        tell(server, "notes", *FACTS)
        extra = {"memory": {"namespace": "notes", "write": False, "recall": recall}, "trace": True}
        reply = server.chat([user(QUESTION)], extra=extra, max_tokens=6, ignore_eos=True)
        assert not recall or recalled(reply)
        return [step["logprob"] for step in reply["extra"]["trace"]["steps"]]

    whole = logprobs(256, recall=True)
    assert logprobs(7, recall=True) == pytest.approx(whole, abs=EXACT_TOLERANCE)
    assert logprobs(256, recall=False) != pytest.approx(whole, abs=EXACT_TOLERANCE)


@pytest.mark.parametrize("name", ["mistral_unwindowed", "qwen35"])
def test_a_gguf_splits_text_as_the_tokenizers_library_does(serve, models, name):
    server = serve(models / f"{name}.gguf")
    tokenizer = Tokenizer.from_file(str(models / name / "tokenizer.json"))
    for text in ["I'LL say it's theStation", "In 2048, 3.14159%", "a://\n/b  two\n\n", "Naïve 鰯 🦀", "हिन्दी q\u0301x"]:
        (choice,) = server.complete(text, max_tokens=1, return_token_ids=True)["choices"]
        assert choice["prompt_token_ids"] == tokenizer.encode(text).ids, text


def test_gemma_writes_html_ends_its_turn_and_needs_no_row_for_its_image_token(serve, models, tmp_path):
    path = shutil.copytree(models / "gemma3", tmp_path / "gemma3") / "tokenizer.json"
    tokenizer, vocabulary = json.loads(path.read_text()), source("gemma3").vocabulary
    unused = [f"<unused{id}>" for id in range(len(vocabulary.tokens) + 3, vocabulary.rows)]
    names = ["<b>", "<start_of_turn>", "<end_of_turn>", *unused, "<image_soft_token>"]
    ids = {name: id for id, name in enumerate(names, len(vocabulary.tokens))}
    plain = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [plain | {"id": id, "content": n, "special": n != "<b>"} for n, id in ids.items()]
    path.write_text(json.dumps(tokenizer))
    server = serve(path.parent)
    (choice,) = server.chat("Hello.", max_tokens=2, logit_bias={ids["<b>"]: 100})["choices"]
    assert choice["message"]["content"] == "<b><b>"
    (choice,) = server.chat("Hello.", max_tokens=2, logit_bias={ids["<end_of_turn>"]: 100})["choices"]
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "`norm_topk_prob` false"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "experts in every layer"),
        ("qwen3", {"model_type": "llama"}, "k_norm.weight` has no place"),
        ("qwen35", {"linear_value_head_dim": 16}, "values as wide as the keys"),
        ("qwen35", {"linear_num_key_heads": 4}, "6 value heads do not divide among 4 key heads"),
        ("qwen35", {"layer_types": ["linear_attention"]}, "should have 5 entries"),
        ("phi35", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "should list 16 numbers"),
        ("phi35", {"partial_rotary_factor": 1.5}, "an even number of 32 dimensions"),
        ("gemma3", {"final_logit_softcapping": 30}, "`final_logit_softcapping` 30"),
        ("gemma3_multimodal", {"text_config": None}, "`text_config` is missing"),
    ],
)
def test_a_configuration_that_cannot_be_run_exactly_is_refused(models, tmp_path, name, change, cause):
    path = shutil.copytree(models / name, tmp_path / name) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    done = run("bench", "--model", path.parent, "--device", "cpu")
    assert done.returncode == 1 and cause in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3", "the architecture qwen3"),
        ("qwen35", "the architecture qwen3_5_text"),
        ("phi35", "longrope"),
        ("phi4_mini", "partial rotary"),
    ],
)
def test_a_model_that_the_trainers_cannot_run_gets_no_student(models, tmp_path, name, cause):
    done = run("student", "init", "--teacher", models / name, "--out", tmp_path / "student")
    assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert not (tmp_path / "student").exists()
