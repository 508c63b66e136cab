"""The rerank routes of Cohere and vLLM, and other names on the language routes."""

import json
import math

import pytest

from tests.inference.protocols.retrieval_models import config, reranker
from tests.support.generation import openai_client
from tests.support.models import python_model, tensor

DOCUMENTS = ["bad", "good good", "so", "good"]
# With the query, only its first six words fit.
LONG = "good " * 6 + "bad " * 6
DEEP = json.loads("[" * 64 + "]" * 64)


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


def send(stack, path="/v1/rerank", headers=None, **fields):
    body = {"model": "ranker", "query": "so", "documents": DOCUMENTS} | fields
    return stack.http.post(path, json=body, headers=headers)


def ranked(stack, **fields):
    results = send(stack, **fields).raise_for_status().json()["results"]
    return [(result["index"], result["relevance_score"]) for result in results]


def manage(stack, method, path, **body):
    reply = stack.http.request(method, f"/api/v1/{path}", json=body, headers=stack.manage_headers)
    return reply.raise_for_status().json()


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_best_first_with_scores_from_0_to_1(retrieval, path):
    reply = send(retrieval, path, top_n=3).json()
    assert reply["results"] == [
        {"index": at, "relevance_score": sigmoid(logit), "document": {"text": DOCUMENTS[at]}}
        for at, logit in ((1, 2), (3, 1), (2, 0))
    ]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("ranker@1", 21)
    assert "warnings" not in reply["meta"]


def test_the_native_api_is_as_it_was(retrieval):
    (result,) = retrieval.predict("ranker", {"query": "so", "text": "bad"}).json()["results"]
    assert result["outputs"] == {"score": -2}
    item = {"inputs": {"query": "so", "text": "bad"}, "parameters": {"_question": "info"}}
    assert retrieval.http.post("/api/v1/models/ranker/predict", json={"items": [item]}).is_error


@pytest.mark.parametrize("last_step", ["Identity", "Sigmoid"])
def test_the_sigmoid_is_applied_once_whoever_applies_it(retrieval, tmp_path, last_step):
    ref = retrieval.register("activated", reranker(tmp_path, last_step), config("reranking"))
    assert ranked(retrieval, model=ref, documents=["bad"]) == [(0, sigmoid(-2))]


def test_objects_are_ranked_by_their_fields_and_come_back_whole(retrieval):
    documents = [{"text": "good", "title": "bad", "id": 7}, {"text": "so", "title": "so"}]
    assert send(retrieval, documents=documents).json()["results"][0]["document"] == documents[0]
    by_both = ranked(retrieval, documents=documents, rank_fields=["title", "text"], top_n=0)
    assert by_both == [(1, sigmoid(0)), (0, sigmoid(-1))]
    assert "document" not in send(retrieval, return_documents=False).json()["results"][0]


@pytest.mark.parametrize(
    ("options", "logit"),
    [
        ({}, 6),
        ({"max_tokens_per_doc": 4096, "priority": 0, "max_chunks_per_doc": 1}, 6),
        ({"max_tokens_per_doc": 2}, 2),
        ({"truncate_prompt_tokens": 7}, 3),
        ({"truncate_prompt_tokens": -1}, 6),
        ({"truncation": "start"}, -12),
    ],
    ids=str,
)
def test_a_long_document_is_cut_as_asked(retrieval, options, logit):
    assert ranked(retrieval, documents=[LONG], **options) == [(0, sigmoid(logit))]


def test_a_document_comes_back_as_it_was_sent(retrieval):
    document = {"text": "so", "id": 2**100}
    assert send(retrieval, documents=[document]).json()["results"][0]["document"] == document


def test_the_reply_says_which_documents_were_cut(retrieval):
    (warning,) = send(retrieval, documents=["so", LONG]).json()["meta"]["warnings"]
    assert warning.endswith(": [1]")


@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        ({"documents": ["so", LONG], "truncation": "error"}, 400, "documents[1]: 16 tokens"),
        ({"documents": ["so", {"title": "so"}]}, 400, "documents[1]: expected a text in 'text'"),
        ({"documents": [{"text": "so", "more": DEEP}]}, 400, "documents: nested more than 64"),
        ({"documents": []}, 400, "the request has no items"),
        ({"documents": [""] * 10_001}, 413, "the request has 10001 items"),
        ({"documents": [""] * 1000, "query": "a" * 70_000}, 413, "query: a copy for each"),
        ({"truncate_prompt_tokens": 3}, 400, "truncate_prompt_tokens: 3 leaves no room"),
        ({"truncate_prompt_tokens": 0}, 400, "truncate_prompt_tokens: 0 is below"),
        ({"max_chunks_per_doc": 10}, 400, "max_chunks_per_doc: only 1"),
        ({"priority": 3}, 400, "priority: only 0"),
        ({"instruction": "Be kind"}, 400, "unknown key"),
        ({"texts": ["so"]}, 400, "texts: this is TEI's form"),
        ({"model": "embedder"}, 400, "embedder@1 does not turn a query and a text into a score"),
        ({"model": "acme/unknown"}, 404, "no model 'acme/unknown'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_place_in_both_protocols_forms(retrieval, fields, status, start):
    reply = send(retrieval, **fields)
    assert (reply.status_code, reply.json()["message"][: len(start)]) == (status, start)
    assert reply.json()["error"]["code"] == status


def test_any_version_with_a_rerankers_signature_answers_with_its_own_scores(retrieval, tmp_path):
    texts = [tensor(name, "STRING", []) for name in ("query", "text")]
    signature = {"inputs": texts, "outputs": [tensor("score", "FP32", [])]}
    source = python_model(tmp_path, 'return {"score": [len(text) for text in inputs["text"]]}')
    retrieval.register("longest", source, {"signature": signature}, True)
    assert ranked(retrieval, model="longest", top_n=2) == [(1, 9), (3, 4)]
    refusal = send(retrieval, model="longest", max_tokens_per_doc=1).json()["message"]
    assert refusal.startswith("max_tokens_per_doc: longest@1 cannot do this")


def test_a_change_of_other_names_holds_at_once(retrieval):
    assert send(retrieval, model="rerank-english").status_code == 404
    manage(retrieval, "PATCH", "models/ranker", add_other_names=["rerank-english"])
    for ref in ("rerank-english", "rerank-english@1", "acme/Rank-v1@live"):
        assert send(retrieval, model=ref).json()["model"] == "ranker@1"
    assert retrieval.predict("rerank-english", {"query": "so", "text": "so"}).status_code == 404
    manage(retrieval, "PATCH", "models/ranker", remove_other_names=["rerank-english"])
    assert send(retrieval, model="rerank-english").status_code == 404


def test_openais_client_finds_a_model_by_its_other_name(retrieval):
    with openai_client(retrieval) as client:
        assert {"embedder", "acme/embed:1"} <= {model.id for model in client.models.list()}
        assert client.models.retrieve("acme/embed:1").id == "acme/embed:1"
        assert client.embeddings.create(model="acme/embed:1", input="so").model == "embedder@1"


def test_a_key_cannot_tell_another_models_name_from_none(retrieval):
    manage(retrieval, "PATCH", "models/ranker", add_other_names=["rank-1"])
    key = manage(retrieval, "POST", "keys", name="embeds-only", models=["embedder"])["key"]
    headers = {"Authorization": f"Bearer {key}"}
    for taken, free in (("acme/Rank-v1", "acme/Rank-v2"), ("rank-1", "rank-2")):
        first, second = (send(retrieval, headers=headers, model=name) for name in (taken, free))
        assert first.status_code == second.status_code in (403, 404)
        assert first.text.replace(taken, free) == second.text
    listed = retrieval.http.get("/v1/models", headers=headers).json()["data"]
    assert [model["id"] for model in listed] == ["embedder", "acme/embed:1"]


def test_a_canary_and_a_shadow_get_these_requests_too(retrieval, tmp_path):
    for _ in range(3):
        retrieval.register("tried", reranker(tmp_path), config("reranking"))
    manage(retrieval, "PUT", "models/tried/aliases/live/shadow", version=3)
    manage(retrieval, "PUT", "models/tried/aliases/live/canary", version=2, percent=50)
    seen, path = set(), "models/tried/comparisons/1/3"

    def all_were_used():
        seen.add(send(retrieval, model="tried").json()["model"])
        retrieval.http.post("/tei/tried/tokenize", json={"inputs": "so"}).raise_for_status()
        return len(seen) == 2 and manage(retrieval, "GET", path)["items"]

    retrieval.up.wait_until(all_were_used, "the canary and the shadow have answered")
    assert not manage(retrieval, "GET", path)["differing"]
