"""TEI's routes under a model's base URL, also through Hugging Face's own client."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from tests.inference.protocols.retrieval_models import WORDS, config, embedder
from tests.support.processes import wait_until

LONG = "good " * 8 + "bad " * 8


def post(stack, path, **body):
    return stack.http.post(f"/tei/{path}", json=body).raise_for_status().json()


def shares(text):
    """The embedder's vector, before it is normalized."""
    tokens = ["[CLS]", *text.split(), "[SEP]"]
    return np.array([tokens.count(word) for word in WORDS]) / len(tokens)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture
def client(retrieval):
    url = f"{retrieval.url}/tei/acme/embed:1"
    return InferenceClient(url, provider="hf-inference", token=retrieval.key)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("good", {}, unit(shares("good"))),
        ("good", {"normalize": False}, shares("good")),
        ("good", {"prompt_name": "query"}, unit(shares("so good"))),
        ("good bad", {"dimensions": 5}, unit(shares("good bad")[:5])),
        (LONG, {}, unit(shares("good " * 8))),
        (LONG, {"truncate": True, "truncation_direction": "left"}, unit(shares("bad " * 8))),
    ],
)
def test_hugging_faces_client_embeds(client, text, options, expected):
    np.testing.assert_allclose(client.feature_extraction(text, **options), [expected], atol=1e-6)


def test_info_and_health(client, retrieval):
    assert client.health_check()
    info = client.get_endpoint_info()
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert (info["model_id"], info["served_model_name"]) == ("acme/embed:1", "embedder@1")
    assert (info["max_input_length"], info["auto_truncate"]) == (10, True)
    info = retrieval.http.get("/tei/ranker//info").json()
    assert (list(info["model_type"]), info["auto_truncate"]) == (["reranker"], False)
    assert retrieval.http.get("/tei/unknown/health").status_code == 404


@pytest.mark.parametrize("path", ["ranker", "ranker@1/", "acme/Rank-v1/rerank"])
def test_rerank(retrieval, path):
    body = {"query": "so", "texts": ["bad", "so"]}
    assert post(retrieval, path, **body) == [
        {"index": 1, "score": 0.5},
        {"index": 0, "score": pytest.approx(1 / (1 + np.exp(2)))},
    ]
    raw = post(retrieval, path, **body, raw_scores=True, return_text=True)
    assert raw[1] == {"index": 0, "score": -2, "text": "bad"}
    cut = post(retrieval, path, query="so", texts=[LONG], truncate=True, raw_scores=True)
    assert cut == [{"index": 0, "score": 6}]


@pytest.mark.parametrize("model", ["embedder", "ranker"])
def test_tokens_have_their_texts_and_bytes_however_many_they_are(retrieval, model):
    short, long = post(retrieval, f"{model}/tokenize", inputs=["Cafés 😀", LONG * 300])
    assert short == [
        {"id": 2, "text": "[CLS]", "special": True, "start": None, "stop": None},
        {"id": 7, "text": "Café", "special": False, "start": 0, "stop": 5},
        {"id": 8, "text": "s", "special": False, "start": 5, "stop": 6},
        {"id": 1, "text": "😀", "special": False, "start": 7, "stop": 11},
        {"id": 3, "text": "[SEP]", "special": True, "start": None, "stop": None},
    ]
    assert len(long) == 4802
    assert post(retrieval, f"{model}/tokenize", inputs=" ", add_special_tokens=False) == [[]]


def test_a_prompt_is_tokenized_with_its_text(retrieval):
    (tokens,) = post(retrieval, "embedder/tokenize", inputs="bad", prompt_name="query")
    assert [token["text"] for token in tokens] == ["[CLS]", "so", "bad", "[SEP]"]


@pytest.mark.parametrize(
    ("path", "body", "status", "start"),
    [
        ("embedder/embed", {"inputs": []}, 400, "inputs: cannot be empty"),
        ("embedder/embed", {"inputs": ["so", ""]}, 400, "inputs[1]: cannot be empty"),
        ("ranker/rerank", {"query": "so", "texts": []}, 400, "texts: cannot be empty"),
        ("embedder/embed", {"inputs": ["so", LONG], "truncate": False}, 422, "inputs[1]: 18 tok"),
        ("ranker/rerank", {"query": "so", "texts": [LONG]}, 422, "texts[0]: 20 tokens"),
        ("embedder/embed", {"inputs": [[4, 5]]}, 422, "inputs: expected text, got token ids"),
        ("embedder/embed", {"inputs": "so", "dimensions": 10}, 422, "dimensions: the model's"),
        ("embedder/embed", {"inputs": "so", "prompt_name": "a"}, 422, "prompt_name: no prompt 'a'"),
        ("embedder/embed", {"inputs": "so", "encoding_format": "base64"}, 422, "encoding_format"),
        ("embedder/embed", {"inputs": "so", "pooling": "cls"}, 422, "unknown key"),
        ("ranker/embed", {"inputs": "so"}, 422, "ranker@1 does not turn a text into an embedding"),
        ("ranker/tokenize", {"inputs": "so", "prompt_name": "a"}, 422, "prompt_name: ranker@1"),
        ("ranker/tokenize", {"inputs": ["a" * 300_000] * 2}, 413, "inputs: more than 500000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_teis_status_and_form(retrieval, path, body, status, start):
    reply = retrieval.http.post(f"/tei/{path}", json=body)
    assert (reply.status_code, reply.json()["error"][: len(start)]) == (status, start)
    assert reply.json()["error_type"] == ("Empty" if status == 400 else "Validation")


def test_a_key_may_come_without_bearer(retrieval):
    for key, status in ((retrieval.key, 200), (retrieval.key[:-1], 401)):
        reply = retrieval.http.get("/tei/ranker/health", headers={"Authorization": key})
        assert reply.status_code == status


def test_the_prediction_log_has_what_callers_sent_and_not_the_question_of_info(stack, tmp_path):
    logged = config("text-embedding", pooling="mean") | {"log": {}}
    stack.register("tei-log", embedder(tmp_path / "m"), logged)
    stack.http.get("/tei/tei-log/info").raise_for_status()
    post(stack, "tei-log/embed", inputs=["good", "bad"])

    def rows():
        reply = stack.http.get("/api/v1/models/tei-log/log", headers=stack.manage_headers)
        return reply.json()["versions"][0]["rows"]

    assert wait_until(rows) == 2
