"""The embedder against transformers, as seen through the similarities that replies report."""

import pytest
from remembering import recalled, send, tell

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CUE = "When does the ferry leave the harbour?"
# Of unlike lengths, so that they are padded when embedded together.
TEXTS = [
    "The ferry leaves at dawn.",
    "Boats to the island depart from the north harbour, weather permitting, shortly after the café opens.",
    "ZOË SAID THE FERRY WAS LATE — AGAIN!",
]


def test_similarities_are_those_of_mean_pooled_minilm(tiny_server, namespace):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    def embed(text):
        with torch.no_grad():
            return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)

    expected = {text: torch.cosine_similarity(embed(CUE), embed(text), dim=0).item() for text in TEXTS}
    tell(tiny_server, namespace, *TEXTS)
    reply = send(tiny_server, namespace, CUE, top_k=len(TEXTS))
    assert dict(zip(recalled(reply), recalled(reply, "similarity"), strict=True)) == pytest.approx(expected, abs=1e-3)
