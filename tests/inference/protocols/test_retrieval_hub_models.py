"""A real cross-encoder and a real embedder on the language routes, against their own library."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from tests.translators.test_hub_models import TEXTS, TOO_LONG

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

QUERY, DOCUMENTS = "Who met Tim Cook?", [*TEXTS, TOO_LONG]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def post(stack, path, **body):
    return stack.http.post(path, json=body).raise_for_status().json()


def in_order(results, score):
    assert [r[score] for r in results] == sorted((r[score] for r in results), reverse=True)
    return [r[score] for r in sorted(results, key=lambda result: result["index"])]


def test_scores_are_the_cross_encoders(stack, library):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, ref = library.CrossEncoder(repository), stack.register("marco", f"hf:{repository}")
    pairs = [(QUERY, text) for text in DOCUMENTS]
    logits = model.predict(pairs)
    raw = post(stack, f"/tei/{ref}/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True)
    np.testing.assert_allclose(in_order(raw, "score"), logits, rtol=0, atol=1e-4)

    def cohere(**options):
        reply = post(stack, "/v2/rerank", model=ref, query=QUERY, documents=DOCUMENTS, **options)
        return in_order(reply["results"], "relevance_score")

    np.testing.assert_allclose(cohere(), 1 / (1 + np.exp(-logits)), rtol=1e-4)
    model.max_seq_length = 9 + len(model.tokenizer.tokenize(QUERY))
    short = 1 / (1 + np.exp(-model.predict(pairs)))
    np.testing.assert_allclose(cohere(max_tokens_per_doc=6), short, rtol=1e-4)
    np.testing.assert_allclose(cohere(truncate_prompt_tokens=model.max_seq_length), short, 1e-4)


def test_vectors_and_tokens_are_the_sentence_transformers(stack, library):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model, ref = library.SentenceTransformer(repository), stack.register("st", f"hf:{repository}")
    client = InferenceClient(f"{stack.url}/tei/{ref}", provider="hf-inference", token=stack.key)
    for width in (None, 64):
        expected = model.encode(DOCUMENTS, truncate_dim=width, normalize_embeddings=True)
        vectors = client.feature_extraction(DOCUMENTS, dimensions=width)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert client.get_endpoint_info()["max_input_length"] == model.max_seq_length
    tokenized = post(stack, f"/tei/{ref}/tokenize", inputs=DOCUMENTS)
    for text, tokens in zip(DOCUMENTS, tokenized, strict=True):
        expected = model.tokenizer(text, return_offsets_mapping=True)
        assert [token["id"] for token in tokens] == expected["input_ids"]
        pieces = [text[start:stop] for start, stop in expected["offset_mapping"][1:-1]]
        assert [token["text"] for token in tokens[1:-1]] == pieces
