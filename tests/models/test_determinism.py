"""On the CPU, a request gets the same reply every time."""

import pytest
from scoring import EXACT, assert_deterministic


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("smollm2", {"model.quantize": "Q8_0"}),
        ("tiny_gpt_oss", {}),
        ("tiny_gpt_oss", EXACT),
        ("tiny_qwen2", {"model.quantize": "Q4_0"}),
    ],
)
def test_load_chunks_threads_and_the_cache_change_no_logprob(request, serve, model, settings):
    assert_deterministic(serve, request.getfixturevalue(model), settings)
