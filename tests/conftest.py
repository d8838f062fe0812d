"""Models and servers for every end-to-end test. A model fixture is a path to give to `Server`."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from guests.conftest import built, probe  # noqa: F401 (the scripted controller, for every folder)
from support import Server
from support.postgres import Postgres

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _saved(factory: pytest.TempPathFactory, family: str, save: dict | None = None, **options) -> Path:
    # Imported late, so that a run that needs no model does not wait for PyTorch.
    from support import tiny

    folder = factory.mktemp("model") / f"tiny-{family.replace('_', '-')}"
    return getattr(tiny, family)(**options).save(folder, **(save or {}))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    """Random weights: 6 layers of width 64, 1,024 tokens, ChatML."""
    return _saved(tmp_path_factory, "llama")


@pytest.fixture(scope="session")
def tiny_qwen2(tmp_path_factory) -> Path:
    """Random weights, with a ChatML template that knows tools."""
    return _saved(tmp_path_factory, "qwen2")


@pytest.fixture(scope="session")
def tiny_gpt_oss(tmp_path_factory) -> Path:
    """Random weights: 4 layers of width 96 (1 and 3 are full attention), 1,056 tokens, Harmony."""
    return _saved(tmp_path_factory, "gpt_oss", {"pack_experts": True})


@pytest.fixture(scope="session")
def harmony_gpt_oss(tmp_path_factory) -> Path:
    """Random weights: 2 layers of width 32, with gpt-oss's real tokenizer."""
    return _saved(tmp_path_factory, "gpt_oss", {"pack_experts": True}, full_vocabulary=True)


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """Real weights, from the hub's cache or else downloaded."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=wanted, ignore_patterns=["*/*"]))


@pytest.fixture
def serve():
    """Starts servers, given `Server`'s arguments, that stop when the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Server(*args, **options))


@pytest.fixture(scope="session")
def tiny_server(tiny_llama):
    """Shared: a test that changes a server starts its own with `serve`."""
    with Server(tiny_llama) as server:
        yield server


@pytest.fixture(scope="session")
def smollm2_server(smollm2):
    """Shared, and quantised to Q8_0 as the default model is."""
    with Server(smollm2, {"model.quantize": "Q8_0"}) as server:
        yield server


@pytest.fixture(scope="session")
def harmony_encoding():
    """OpenAI's own renderer and tokenizer, on the local copy of its vocabulary."""
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding

    from support.vocabulary import O200K_FOLDER

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(O200K_FOLDER))
        return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="session")
def postgres():
    """Shared: a test that kills the database starts a `Postgres` of its own."""
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres) -> str:
    """A new, empty database, in which pgvector is available but not yet created."""
    return postgres.new_database()
