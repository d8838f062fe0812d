"""The workspace with no adapter: it reads, reports and changes nothing."""

import pytest
from replies import COMPLETIONS, EXACT, error_of, generate, ids, logprobs, prompt_of, steps

from support import ROOT
from support.server import eventually, run

HOOKED = 2  # Layers 1 and 5 of the tiny Llama.


@pytest.mark.parametrize("precision", ["f32", "fast"])
@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt_oss"])
def test_logprobs_equal_the_plain_models(serve, request, model, precision):
    path, settings = request.getfixturevalue(model), {"model.precision": precision, "kv.prefix_cache": False}
    hooked, plain = serve(path, settings), serve(path, settings, config=ROOT / "configs" / "hooks_off.yaml")
    expected = generate(plain, prompt_of(150), 40)
    for hooks in [True, False, {"gate": False}]:
        reply = generate(hooked, prompt_of(150), 40, extra={"hooks": hooks})
        assert (ids(reply), logprobs(reply)) == (ids(expected), logprobs(expected)), hooks


def test_a_trace_shows_moving_slots_and_no_write(tiny_server):
    trace = steps(generate(tiny_server, prompt_of(20), 6, extra={"trace": True}))
    assert [step["step"] for step in trace] == list(range(6))
    for step in trace:
        assert step["entropy"] > 0 and set(step["gate"]) == {"kv", "residual"}
        assert step["write_norms"] == step["kv_norms"] == [0] * HOOKED
        assert len(step["slot_drift"]) == 6 and max(step["slot_drift"]) > 0
        assert step["recalled_entries"] == step["synthesised_entries"] == step["memory_hits"] == 0


def test_without_probes_the_slots_stand_still(tiny_server):
    trace = steps(generate(tiny_server, prompt_of(20), 4, extra={"trace": True, "hooks": {"probes": False}}))
    assert len(trace) == 4 and not any(drift for step in trace for drift in step["slot_drift"])


def test_the_slots_have_the_configured_number(serve, tiny_llama):
    server = serve(tiny_llama, {"hooks.slots": 3, "hooks.slot_dim": 16, "hooks.probe_dim": 8, "hooks.iterations": 2})
    (step,) = steps(generate(server, prompt_of(5), 1, extra={"trace": True}))
    assert len(step["slot_drift"]) == 3


def test_nvirt_over_the_cap_is_refused_with_the_cap(serve, tiny_llama):
    server = serve(tiny_llama, {"hooks.max_nvirt": 5})
    generate(server, [5], 1, extra={"hooks": {"nvirt": 5}})
    error = error_of(server.post(COMPLETIONS, prompt=[5], extra={"hooks": {"nvirt": 6}}))
    assert error["param"] == "extra.hooks.nvirt" and "is 5, found 6" in error["message"]


def test_a_switch_in_the_config_reloads_and_a_request_overrides_it(serve, tiny_llama, tmp_path):
    def kinds(**extra):
        return [guest["kind"] for guest in generate(server, [5], 1, extra=extra)["extra"]["guests"]]

    config = tmp_path / "ws.yaml"
    config.write_text("hooks: {gate: true}\n")
    server = serve(tiny_llama, config=config)
    assert "gate" in kinds()
    config.write_text("hooks: {gate: false, probes: false}\n")
    eventually(lambda: not server.get("/health")["hooks"]["probes"], "the config to reload")
    assert "gate" not in kinds() and "gate" in kinds(hooks={"gate": True})


@pytest.mark.parametrize(("layer", "cause"), [(2, "sliding window"), (4, "below 4")])
def test_a_layer_that_cannot_recall_stops_the_server(tiny_gpt_oss, tmp_path, layer, cause):
    flags = ["--port", 0, "--device", "cpu", "--model", tiny_gpt_oss, "--data", tmp_path]
    done = run("serve", *flags, "--set", f"recall.layers=[1, {layer}]")
    assert done.returncode == 1 and "recall.layers" in done.stderr and cause in done.stderr


def test_the_plain_model_refuses_a_recall_that_it_cannot_make(serve, tiny_llama):
    server, memory = serve(tiny_llama, EXACT), {"namespace": "notes"}
    error = error_of(server.post(COMPLETIONS, prompt=[5], extra={"hooks": False, "memory": memory}))
    assert error["param"] == "extra.memory" and "prompt_tokens" in error["message"]
    generate(server, [5], 1, extra={"hooks": False, "memory": memory | {"recall": False, "write": False}})
