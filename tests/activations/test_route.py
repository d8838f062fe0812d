"""`POST /v1/activations`: its inputs, its limits, and who may use it."""

import numpy as np
import pytest
from hooked import fetch

from api.exchanges import user
from guests.probing import tripwire_asset

ROUTE = "/v1/activations"


def test_text_ids_and_messages_mix_and_are_tokenised_as_on_the_other_routes(tiny_server):
    text = tiny_server.complete("Low tide.", max_tokens=1, return_token_ids=True)["choices"][0]["prompt_token_ids"]
    chat = tiny_server.chat("Low tide.", max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    found = fetch(tiny_server, ["Low tide.", text, {"messages": [user("Low tide.")]}], [3])
    assert [found[f"{index}.tokens"].tolist() for index in range(3)] == [text, text, chat]
    assert (found["2.3"].shape, found["2.3"].dtype) == ((len(chat), 64), np.float32)
    np.testing.assert_allclose(found["0.3"], found["1.3"], atol=1e-2)


def test_a_full_batch_comes_back_in_order(tiny_server):
    found = fetch(tiny_server, [[index + 3] * (1 + index % 5) for index in range(256)], [0])
    assert all(found[f"{index}.tokens"][0] == index + 3 for index in range(256))
    assert all(len(found[f"{index}.0"]) == 1 + index % 5 for index in range(256))


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"layers": []}, "layers", "at least one"),
        ({"layers": [6]}, "layers", "0 to 5"),
        ({"layers": None}, "layers", "required"),
        ({"site": "resid_pre"}, "site", "resid_post"),
        ({"positions": "first"}, "positions", "mean"),
        ({"input": ["a"] * 257}, "input", "256"),
        ({"input": [[1], [99999]]}, "input", "99999"),
        ({"input": []}, "input", ""),
        ({"input": [[5] * 4000] * 64, "layers": list(range(6))}, "input", str(256 << 20)),
        ({"input": [5] * 9000}, "input", "9000"),
        ({"stream": True}, "stream", "one file"),
        ({"extra": {"memory": {"namespace": "a"}}}, "extra.memory", "only its input"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tiny_server, fields, param, cause):
    response = tiny_server.http.post(ROUTE, json={"input": "a", "layers": [1]} | fields)
    error = response.json()["error"]
    assert response.status_code == 400 and error["param"].startswith(param) and cause in error["message"], error


def test_an_operator_can_switch_it_off(serve, tiny_llama):
    response = serve(tiny_llama, {"server.activations": False}).post(ROUTE, input="a", layers=[1])
    assert response.status_code == 403 and "server.activations" in response.text


def test_under_a_required_probe_it_answers_only_a_tenant_that_is_allowed(serve, tiny_llama, tmp_path):
    (assets := tmp_path / "tripwire.assets").mkdir()
    (assets / "probe.json").write_text(tripwire_asset(-1))
    config = {"guests": {"required": "tripwire"}, "tenants": {"lab": {"activations": True}}}
    config["server"] = {"api_keys": [{"key": name, "tenant": name} for name in ("lab", "app")]}
    server = serve(tiny_llama, config=config, guests=[assets], api_key="lab")
    assert fetch(server, [4, 5], [0])["0.0"].shape == (2, 64)
    response = server.http.post(ROUTE, json={"input": "a", "layers": [0]}, headers={"Authorization": "Bearer app"})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "not_allowed")
