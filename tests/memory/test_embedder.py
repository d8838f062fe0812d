"""The embedder and the reranker against transformers, as seen through what replies report."""

import pytest
from remembering import send, tell

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CUE = "When does the ferry leave the harbour?"
# Of unlike lengths, since they are packed together in one pass.
TEXTS = [
    "The ferry leaves at dawn.",
    "Boats to the island depart from the north harbour, weather permitting, shortly after the café opens.",
    "ZOË SAID THE FERRY WAS LATE — AGAIN!",
]


def everything(server, namespace: str) -> list[dict]:
    policy = {"memory_policy": {"name": "default", "options": {"floor": 0}}}
    return send(server, namespace, CUE, extra=policy)["extra"]["recalled"]


def test_similarities_are_those_of_mean_pooled_minilm(tiny_server, namespace):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    def embed(text):
        with torch.no_grad():
            return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)

    expected = {text: torch.cosine_similarity(embed(CUE), embed(text), dim=0).item() for text in TEXTS}
    tell(tiny_server, namespace, *TEXTS)
    found = {hit["text"]: hit["similarity"] for hit in everything(tiny_server, namespace)}
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_rerankers_logits_are_those_of_the_cross_encoder(tiny_server, namespace):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    expected = {text: model(**tokenizer(CUE, text, return_tensors="pt")).logits.item() for text in TEXTS}
    tell(tiny_server, namespace, *TEXTS)
    found = {hit["text"]: hit["why"]["reranker"] for hit in everything(tiny_server, namespace)}
    assert found == pytest.approx(expected, abs=1e-3)
