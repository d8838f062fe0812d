"""Embeddings, rerank and the tokenizer's routes, against transformers."""

import numpy as np
import pytest
import torch
from exchanges import TOOL, prompt_ids, refusal, user
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# The third is longer than the memory itself reads of a text.
TEXTS = ["High tide at Oban is at 06:40.", "Zoë bakes on Fridays.", "The ferry leaves at dawn. " * 50 + "Bring a coat."]
LONG = "word " * 600


def test_embeddings_are_transformers_in_both_encodings(tiny_server):
    batch = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        sums = (AutoModel.from_pretrained(EMBEDDER)(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    for fields in [{}, {"encoding_format": "float", "dimensions": 384}]:
        reply = tiny_server.openai.embeddings.create(model="any", input=TEXTS, **fields)
        assert reply.usage.prompt_tokens == batch.attention_mask.sum()
        np.testing.assert_allclose([it.embedding for it in reply.data], torch.nn.functional.normalize(sums), atol=1e-4)


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_scores_are_transformers(tiny_server, route):
    query = "When does the ferry leave?"
    batch = AutoTokenizer.from_pretrained(RERANKER)([query] * 3, TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        wanted = AutoModelForSequenceClassification.from_pretrained(RERANKER)(**batch).logits[:, 0].sigmoid()
    results = tiny_server.post(route, query=query, documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=2).json()[
        "results"
    ]
    assert [it["index"] for it in results] == wanted.argsort(descending=True)[:2].tolist()
    for it in results:
        assert it["document"]["text"] == TEXTS[it["index"]]
        assert it["relevance_score"] == pytest.approx(wanted[it["index"]].item(), rel=1e-3)


def test_a_text_that_is_too_long_is_refused_unless_it_may_be_cut(tiny_server):
    for route, name in [("/v1/embeddings", "input"), ("/v1/rerank", "documents")]:
        fields = {"query": "Why?", name: ["a"] * 40 + [LONG]}
        error = refusal(tiny_server.post(route, **fields))
        assert (error["code"], error["param"]) == ("context_length_exceeded", f"{name}[40]")
        assert tiny_server.post(route, truncate_prompt_tokens=-1, **fields).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"input": []}, "input"), ({"input": [[1, 2]]}, "input[0]"), ({"input": "a", "dimensions": 64}, "dimensions")],
)
def test_a_bad_request_for_embeddings_is_refused_by_name(tiny_server, fields, param):
    assert refusal(tiny_server.post("/v1/embeddings", **fields))["param"] == param


def test_the_tokenizer_is_served(tiny_server, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    for text in ["", " Zoë's tide\n", f"a{tokenizer.eos_token}b"]:
        reply = tiny_server.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
        assert (reply["tokens"], reply["count"]) == (ids := tokenizer.encode(text, add_special_tokens=False), len(ids))
        assert tiny_server.post("/detokenize", tokens=ids).json() == {"prompt": text}
    chat = {"messages": [user("Tide?")], "tools": [TOOL]}
    assert tiny_server.post("/tokenize", **chat).json()["tokens"] == prompt_ids(tiny_server, **chat)
    info = tiny_server.get("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    assert refusal(tiny_server.post("/detokenize", tokens=[10**7]))["param"] == "tokens"
