"""The unmodified clients of Cohere and LlamaIndex, against a live server."""

from types import SimpleNamespace

import pytest

from tests.inference.protocols import environments
from tests.inference.protocols.test_clients import run_checks

pytestmark = [pytest.mark.heavy, pytest.mark.clients]

CLIENTS = (
    "cohere==7.4.0",
    "llama-index-embeddings-text-embeddings-inference==0.6.0",
    "llama-index-postprocessor-tei-rerank==0.6.0",
)


def test_cohere_and_llamaindex(retrieval):
    served = SimpleNamespace(url=retrieval.url, key=retrieval.key, grpc="")
    run_checks(environments.python_with(*CLIENTS), "retrieval_checks.py", served)
