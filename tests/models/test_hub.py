"""Quantisations and revisions from a mock of the hub."""

import json
import subprocess
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from mock_hub import REPOSITORY, MockHub, commit_of

from support import gguf_files, run, tiny
from support.llama_cpp import tool

PROXIES = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]


@pytest.fixture(scope="module")
def files(tmp_path_factory) -> dict[str, bytes]:
    """What is not to be picked is no GGUF at all."""
    folder, source = tmp_path_factory.mktemp("repository"), tiny.llama()
    gguf_files.write(source, folder / "tiny-Q4_K_M.gguf", Kind.Q4_0)
    gguf_files.write(source, folder / "tiny.q8_0.gguf", Kind.Q8_0)
    whole = gguf_files.write(source, folder / "whole", Kind.F16)
    (folder / "F16").mkdir()
    command = [tool("llama-gguf-split"), "--split-max-tensors", "30", whole, folder / "F16" / "tiny-F16"]
    subprocess.run(command, check=True, capture_output=True)
    decoys = ["config.json", "tiny-BF16.gguf", "mmproj-F16.gguf", "tiny-UD-Q4_K_M.gguf", "t-Q8_0_L.gguf"]
    real = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    return real | dict.fromkeys(decoys, b"{}")


@pytest.fixture
def hub(files):
    with MockHub() as hub:
        hub.revisions["main"] = files
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    cache = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
    unset = dict.fromkeys(["HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", *PROXIES, *map(str.upper, PROXIES)], "")
    return cache | unset | {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}


@pytest.mark.parametrize(
    ("suffix", "kind", "fetched"),
    [
        ("", "Q4_0", ["tiny-Q4_K_M.gguf"]),
        (":Q8_0", "Q8_0", ["tiny.q8_0.gguf"]),
        (":tiny.q8_0.gguf", "Q8_0", ["tiny.q8_0.gguf"]),
        (":f16", "F16", ["F16/tiny-F16-00001-of-00002.gguf", "F16/tiny-F16-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_quantisation_is_fetched_and_only_once(serve, hub, env, suffix, kind, fetched):
    server = serve(REPOSITORY + suffix, env=env)
    assert kind in server.get("/health")["quant_kind"]
    assert server.complete("Moss", model=REPOSITORY + suffix, max_tokens=1)["model"] == REPOSITORY + suffix
    assert hub.downloads == fetched
    assert all(try_to_load_from_cache(REPOSITORY, name, env["HF_HUB_CACHE"]) for name in fetched)
    assert kind in serve(REPOSITORY + suffix, env=env | {"HF_HUB_OFFLINE": "1"}).get("/health")["quant_kind"]


def test_a_name_means_the_same_whatever_was_fetched_before(serve, hub, env, files, tiny_llama):
    hub.revisions["main"] = {path.name: path.read_bytes() for path in tiny_llama.iterdir()} | {
        "tiny-Q4_K_M.gguf": files["tiny-Q4_K_M.gguf"],
        "tiny-UD-Q4_K_M.gguf": files["tiny.q8_0.gguf"],
    }
    for suffix, kind in [(":UD-Q4_K_M", "Q8_0"), (":Q4_K_M", "Q4_0"), ("", "BF16")]:
        assert serve(REPOSITORY + suffix, env=env).get("/health")["quant_kind"] == kind
    assert not scan_cache_dir(env["HF_HUB_CACHE"]).warnings


@pytest.mark.parametrize(("suffix", "name"), [("", "tiny-mxfp4.gguf"), (":Q8_0", "Q8_0/tiny.gguf")])
def test_the_only_model_is_the_default_and_a_folder_may_name_the_type(serve, hub, env, files, suffix, name):
    hub.revisions["main"] = {name: files["tiny.q8_0.gguf"], "mmproj-F16.gguf": b""}
    for offline in ["", "1"]:
        assert serve(REPOSITORY + suffix, env=env | {"HF_HUB_OFFLINE": offline}).get("/health")["quant_kind"] == "Q8_0"


@pytest.mark.parametrize("revision", ["refs/pr/1", commit_of("refs/pr/1")])
def test_a_revision_is_fetched_and_leaves_main_alone(serve, hub, env, files, revision):
    hub.revisions["refs/pr/1"] = {"tiny-Q4_K_M.gguf": files["tiny.q8_0.gguf"]}
    assert "Q8_0" in serve(f"{REPOSITORY}:Q4_K_M@{revision}", env=env).get("/health")["quant_kind"]
    cached = try_to_load_from_cache(REPOSITORY, "tiny-Q4_K_M.gguf", env["HF_HUB_CACHE"], revision)
    assert Path(cached).read_bytes() == files["tiny.q8_0.gguf"]
    assert "Q4_0" in serve(f"{REPOSITORY}:Q4_K_M", env=env).get("/health")["quant_kind"]


def test_a_folder_is_fetched_at_a_revision_from_a_hub_that_fails_at_first(serve, hub, env, tiny_llama):
    hub.revisions["v2"], hub.failures = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}, 2
    assert "BF16" in serve(f"{REPOSITORY}@v2", env=env).get("/health")["quant_kind"]
    assert "model.safetensors" in hub.downloads


def test_a_template_that_only_the_processors_file_has_is_fetched_and_used(serve, hub, env, tiny_llama):
    folder = {path.name: path.read_bytes() for path in tiny_llama.iterdir() if path.suffix != ".jinja"}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = json.loads(folder["tokenizer_config.json"]) | {"chat_template": None}
    folder["tokenizer_config.json"] = json.dumps(settings).encode()
    hub.revisions["main"] = folder | {"chat_template.json": json.dumps({"chat_template": template}).encode()}
    assert serve(REPOSITORY, env=env).get("/tokenizer_info")["chat_template"] == template


def test_what_the_python_client_cached_is_used(serve, hub, env, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hf_hub_download(REPOSITORY, "tiny.q8_0.gguf", cache_dir=env["HF_HUB_CACHE"], endpoint=hub.url, token=False)
    assert "Q8_0" in serve(f"{REPOSITORY}:Q8_0", env=env).get("/health")["quant_kind"]
    assert hub.downloads == ["tiny.q8_0.gguf"]


def test_the_token_file_and_no_proxy_are_obeyed(serve, hub, env, tmp_path):
    (tmp_path / "token").write_text("made-up\n")
    with MockHub() as proxy:
        serve(f"{REPOSITORY}:Q8_0", env=env | {"HF_TOKEN_PATH": str(tmp_path / "token"), "ALL_PROXY": proxy.url})
        assert not proxy.requests
    assert hub.tokens == {"Bearer made-up"}


@pytest.mark.parametrize(("suffix", "cause"), [(":Q5_K_M", "tiny.q8_0.gguf"), (":Q8_0@v9", "revision v9")])
def test_what_the_hub_lacks_is_refused_before_any_download(hub, env, tmp_path, suffix, cause):
    arguments = ["--port", 0, "--device", "cpu", "--model", REPOSITORY + suffix, "--data", tmp_path / "data"]
    done = run("serve", *arguments, env=env, timeout=60)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert not hub.downloads


def refusal(env, folder) -> str:
    done = run("bench", "--device", "cpu", "--model", "owner/absent", "--data", folder / "data", env=env, timeout=60)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(
    ("variables", "used"),
    [(["HTTPS_PROXY"], None), (["ALL_PROXY"], "ALL_PROXY"), (["all_proxy", "HTTP_PROXY"], "HTTP_PROXY")],
)
def test_an_address_takes_the_proxy_of_its_own_scheme_first(hub, env, tmp_path, variables, used):
    with MockHub() as first, MockHub() as second:
        proxies = dict(zip(variables, [first, second], strict=False))
        refusal(env | {"no_proxy": ""} | {name: proxy.url for name, proxy in proxies.items()}, tmp_path)
        assert [name for name, server in (proxies | {None: hub}).items() if server.requests] == [used]


def test_a_proxy_that_cannot_be_used_is_not_bypassed(hub, env, tmp_path):
    with MockHub() as proxy:
        address = proxy.url.replace("http://", "ftp://ann:open-sesame@")
        message = refusal(env | {"no_proxy": "", "ALL_PROXY": address}, tmp_path)
    assert "ALL_PROXY" in message and "sesame" not in message
    assert not hub.requests
