"""Run by test_retrieval_clients.py, in an environment with Cohere's and LlamaIndex's clients."""

import asyncio
import math
import os

import cohere
import pytest
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

URL, KEY = os.environ["SERVER_URL"], os.environ["SERVER_KEY"]
ASKED = {"model": "acme/Rank-v1", "query": "so", "documents": ["bad", "good good", "good"]}
BEST = [(1, pytest.approx(1 / (1 + math.exp(-2)))), (2, pytest.approx(1 / (1 + math.exp(-1))))]


def ranks(reply):
    return [(result.index, result.relevance_score) for result in reply.results]


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_reranks_and_raises_its_own_errors(kind):
    client = kind(KEY, base_url=URL)
    reply = client.rerank(**ASKED, top_n=2)
    assert (ranks(reply), reply.meta.tokens.input_tokens) == (BEST, 16)
    with pytest.raises(cohere.NotFoundError) as refusal:
        client.rerank(**ASKED | {"model": "rerank-v3.5"})
    assert refusal.value.body["message"].startswith("no model 'rerank-v3.5'")
    with pytest.raises(cohere.UnauthorizedError):
        kind("wrong", base_url=URL).rerank(**ASKED)


def test_cohere_v1_takes_objects():
    documents = [{"text": "so", "title": text} for text in ASKED["documents"]]
    reply = cohere.Client(KEY, base_url=URL).rerank(
        **ASKED | {"documents": documents}, rank_fields=["title"], return_documents=True, top_n=2
    )
    assert (ranks(reply), reply.results[0].document.title) == (BEST, "good good")


def test_cohere_v2_cuts_documents():
    client = cohere.AsyncClientV2(KEY, base_url=URL)
    reply = asyncio.run(client.rerank(**ASKED, max_tokens_per_doc=1))
    assert ranks(reply)[:2] == [(1, BEST[1][1]), BEST[1]]


def test_llamaindex_embeds():
    model = TextEmbeddingsInference("any", base_url=f"{URL}/tei/embedder", auth_token=KEY)
    vectors = model.get_text_embedding_batch(["good so", "bad " * 50])
    assert vectors[0] == pytest.approx([0, 0, 0.5, 0.5, 0.5, 0, 0.5, 0, 0])
    assert vectors[1][5] == pytest.approx(8 / math.sqrt(66))


def test_llamaindex_reranks():
    reranker = TextEmbeddingInference(2, base_url=f"{URL}/tei/acme/Rank-v1", auth_token=KEY)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in ASKED["documents"]]
    best = reranker.postprocess_nodes(nodes, query_str="so")
    assert [(ASKED["documents"].index(node.text), node.score) for node in best] == BEST
