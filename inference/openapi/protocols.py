"""Describes the routes of other servers' protocols, and those for health and metrics.

Each protocol's own specification has the details.
"""

from collections.abc import Iterator
from typing import Any, get_args

from batchline.codecs.djl.generation import JSON_LINES
from batchline.codecs.generation import EVENT_STREAM
from batchline.codecs.openai.requests import Chat, Completion, Embed
from batchline.codecs.openai.response_requests import Respond
from batchline.codecs.retrieval.cohere import Rerank
from batchline.codecs.retrieval.tei import TeiEmbed, TeiRerank, TeiTokenize
from batchline.codecs.tensors import formats as tensor_formats
from batchline.codecs.transcriptions import ResponseFormat
from inference.observability.backlog import PoolReport
from inference.openapi import shapes
from inference.openapi.document import BINARY, JSON, TEXT, Content, Operation, Refusal
from inference.protocols.v2.rest import IndexRequest

_OCTETS = "application/octet-stream"
_TRANSCRIBE = {
    "type": "object",
    "required": ["file", "model"],
    "properties": {
        "file": BINARY,
        **dict.fromkeys(("model", "language", "prompt"), TEXT),
        "temperature": {"type": "number", "minimum": 0, "maximum": 1},
        "response_format": {"type": "string", "enum": list(get_args(ResponseFormat))},
        "stream": {"type": "boolean"},
        "timestamp_granularities[]": {"type": "array", "items": {"enum": ["segment"]}},
    },
}


class _Protocol:
    """Collects the operations of one protocol. A bare type stands for JSON of that type."""

    def __init__(self, tag: str, error: Any) -> None:
        self.tag, self.error = tag, _content(error)
        self.operations: list[Operation] = []

    def add(self, route: str, text: str, reply: Any, body: Any = None, **more: Any) -> None:
        """Add a route such as `GET /v2`. With `probe=True`, it may also answer 503."""
        method, path = route.split()
        statuses = (200, 503) if more.pop("probe", False) else (200,)
        replies = dict.fromkeys(statuses, _content(reply))
        fields = {"error": self.error, "tag": self.tag, **more}
        self.operations.append(Operation(method, path, text, replies, _content(body), **fields))


def _content(kind: Any) -> Content:
    return kind if isinstance(kind, dict) else {JSON: kind} if kind else {}


def operations() -> Iterator[Operation]:
    """Yield the operations of every protocol."""
    for protocol in (_monitoring, _v2, _v1, _openai, _rerank, _tei, _djl, _eas):
        yield from protocol().operations


def _monitoring() -> _Protocol:
    ours = _Protocol("Operations", Refusal)
    ours.add("GET /healthz", "Whether the process is alive", dict[str, str], public=True)
    ours.add("GET /readyz", "Whether it can serve", shapes.Readiness, public=True, probe=True)
    ours.add("GET /api/v1/status", "Models, workers, queues and problems", shapes.StatusReply)
    ours.add("GET /api/v1/pools/{pool}", "A pool's backlog", PoolReport, query={"recent": int})
    ours.add("GET /metrics", "Metrics for Prometheus", {"text/plain": TEXT})
    ours.add("GET /api/v1/models/{ref}/openapi.json", "One version's own schema", shapes.Fields)
    return ours


def _v2() -> _Protocol:
    v2 = _Protocol("Open Inference Protocol", shapes.TextError)
    v2.add("GET /v2", "Describe the server", shapes.ServerMetadata)
    v2.add("GET /v2/health/live", "Whether it is alive", dict[str, bool], public=True)
    v2.add("GET /v2/health/ready", "Whether it can serve", dict[str, bool], public=True, probe=True)
    for model in ("/v2/models/{ref}", "/v2/models/{model}/versions/{version}"):
        v2.add(
            f"POST {model}/infer",
            "Run items\n\nBinary tensors may follow the JSON, as in Triton. "
            "`/v2/pipelines/` means the same as `/v2/models/`.",
            {JSON: shapes.InferResponse, _OCTETS: BINARY},
            shapes.InferRequest,
        )
        v2.add(f"GET {model}", "Describe a model", shapes.ModelMetadata)
        v2.add(f"GET {model}/ready", "Whether a model can answer", shapes.ModelReady)
        v2.add(f"GET {model}/config", "A model's config, as Triton gives it", shapes.Fields)
        v2.add(f"GET {model}/stats", "A model's statistics", shapes.Statistics)
        v2.add(
            f"POST {model}/generate",
            "Generate text",
            shapes.GenerateResponse,
            shapes.GenerateRequest,
        )
        v2.add(
            f"POST {model}/generate_stream",
            "Stream text",
            {EVENT_STREAM: {}},
            shapes.GenerateRequest,
        )
    v2.add("GET /v2/models/stats", "Every model's statistics", shapes.Statistics)
    v2.add(
        "POST /v2/repository/index",
        "List the versions",
        list[shapes.IndexEntry],
        IndexRequest,
    )
    return v2


def _v1() -> _Protocol:
    v1 = _Protocol("KServe v1 and TensorFlow Serving", shapes.TextError)
    v1.add("GET /", "Whether it is alive; a browser goes to the admin", dict[str, str], public=True)
    v1.add("GET /v1/models", "List the models, also as OpenAI does", shapes.ModelList)
    for model in ("{ref}", "{model}/versions/{version}", "{model}/labels/{alias}"):
        v1.add(f"POST /v1/models/{model}:predict", "Run items", shapes.V1Response, shapes.V1Request)
        v1.add(f"GET /v1/models/{model}", "Whether a model can answer", shapes.ModelReady)
        v1.add(f"GET /v1/models/{model}/metadata", "Describe a model", shapes.Fields)
    return v1


def _openai() -> _Protocol:
    openai, choices = (
        _Protocol("OpenAI", shapes.OpenAiError),
        {JSON: shapes.Choices, EVENT_STREAM: {}},
    )
    openai.add("POST /v1/completions", "Continue a text", choices, Completion)
    openai.add("POST /v1/chat/completions", "Answer a chat", choices, Chat)
    response = {JSON: shapes.ResponseObject, EVENT_STREAM: {}}
    openai.add("POST /v1/responses", "Answer a chat, storing nothing", response, Respond)
    openai.add("POST /v1/embeddings", "Embed texts", shapes.Embeddings, Embed)
    form = {"multipart/form-data": _TRANSCRIBE}
    transcript: Content = {JSON: shapes.Fields, "text/plain": TEXT, EVENT_STREAM: {}}
    openai.add("POST /v1/audio/transcriptions", "Turn speech into text", transcript, form)
    return openai


def _rerank() -> _Protocol:
    rerank = _Protocol("Cohere and vLLM", shapes.RerankError)
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        rerank.add(f"POST {path}", "Order documents by a query", shapes.Reranked, Rerank)
    return rerank


def _tei() -> _Protocol:
    tei, base = _Protocol("Text Embeddings Inference", shapes.TeiError), "/tei/{ref}"
    vectors, ranks = list[list[float]], list[shapes.TeiRank]
    tei.add(f"POST {base}/embed", "Embed texts", vectors, TeiEmbed)
    tei.add(f"POST {base}/rerank", "Order texts by a query", ranks, TeiRerank)
    tei.add(f"POST {base}/tokenize", "Tokenize texts", list[list[shapes.TeiToken]], TeiTokenize)
    text = "Embed or rerank\n\nA body with `texts` is that of `/rerank`."
    tei.add(f"POST {base}", text, list[list[float] | shapes.TeiRank], TeiEmbed)
    tei.add(f"GET {base}/info", "Describe a model", shapes.Fields)
    for path in (base, f"{base}/health"):
        tei.add(f"GET {path}", "Whether a model can answer", None)
    return tei


def _djl() -> _Protocol:
    djl = _Protocol("DJL Serving", shapes.DjlError)
    formats = (tensor_formats.NDLIST, tensor_formats.NPZ, tensor_formats.SAFETENSORS)
    body: dict[str, Any] = {JSON: {}} | dict.fromkeys(formats, BINARY)
    reply: Content = body | {JSON_LINES: {}}
    text = "Run items\n\nA tensor of the signature's rank is one item; one more axis counts items."
    for path in ("/predictions/{ref}", "/predictions/{model}/{version}", "/models/{ref}/invoke"):
        djl.add(f"POST {path}", text, reply, body)
    djl.add("POST /invocations", text, reply, body, query={"model_name": str, "model_version": str})
    health = "Whether it can serve\n\nWith a key, it names that key's models."
    djl.add("GET /ping", health, shapes.Fields, public=True, probe=True)
    return djl


def _eas() -> _Protocol:
    eas, message = _Protocol("EAS", {"text/plain": TEXT}), {_OCTETS: BINARY}
    eas.add("POST /api/predict/{ref}", "Run items, as EAS's protobuf messages", message, message)
    return eas
