"""Describes the JSON of the routes in `protocols`, down to the fields that callers rely on.

Requests are derived from the structs that decode them. Replies are built as plain dicts, so their
shapes are written here.
"""

from typing import Any, Literal, NotRequired, TypedDict, cast

import msgspec

from batchline.codecs import kserve_v1
from batchline.codecs.oip import rest
from batchline.core.data.tensors import Datatype
from inference.protocols.v2.generate import GenerateBody

Fields = dict[str, Any]


def _from_struct(name: str, struct: type[msgspec.Struct], text: str, **types: Any) -> Any:
    """Return a TypedDict with the fields of the struct that a codec decodes.

    A codec leaves some fields as raw JSON, to decode them later. `types` says what those hold.
    """
    fields = {}
    for field in msgspec.structs.fields(struct):
        kind = types.get(field.name, Any if field.type is msgspec.Raw else field.type)
        fields[field.encode_name] = kind if field.required else NotRequired[kind]
    shape = cast(Any, TypedDict)(name, fields)
    shape.__doc__ = text
    return shape


InputTensor = _from_struct(
    "InputTensor",
    rest.InputTensor,
    "An input. Its first axis counts items, and `data` is flat or nested.",
    datatype=Datatype,
    data=list[Any],
)
InferRequest = _from_struct(
    "InferRequest",
    rest.InferBody,
    "A request to run items.",
    inputs=list[InputTensor],  # type: ignore[valid-type]
    parameters=Fields,
)
GenerateRequest = _from_struct(
    "GenerateRequest", GenerateBody, "A request to generate text.", parameters=Fields
)
V1Request = _from_struct(
    "V1Request",
    kserve_v1.PredictBody,
    "A request to run items: one entry of `instances` for each, or whole tensors in `inputs`.",
    instances=list[Any],
    parameters=Fields,
)


class Readiness(TypedDict):
    """Whether the server can serve, and the result of each check."""

    status: Literal["ready", "not ready"]
    database: bool
    redis: bool
    worker: bool


class StatusReply(TypedDict):
    """The state of the models, workers and queues, with any problems."""

    models: list[Fields]
    workers: list[Fields]
    processes: list[Fields]
    pools: list[Fields]
    queues: list[Fields]
    problems: list[str]


class TextError(TypedDict):
    """An error that is only a message."""

    error: str


class TensorMetadata(TypedDict):
    """A tensor's name, datatype and shape."""

    name: str
    datatype: Datatype
    shape: list[int]


class OutputTensor(TensorMetadata):
    """An output. Its first axis counts items. It has no `data` if it is sent as binary."""

    data: NotRequired[list[Any]]
    parameters: NotRequired[Fields]


class InferResponse(TypedDict):
    """The outputs of an infer request."""

    model_name: str
    model_version: str
    id: NotRequired[str]
    outputs: list[OutputTensor]


class ModelMetadata(TypedDict):
    """A model's versions, inputs and outputs."""

    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(TypedDict):
    """The server's name and release, and the protocol extensions that it supports."""

    name: str
    version: str
    extensions: list[str]


class ModelReady(TypedDict):
    """Whether a model can answer."""

    name: str
    ready: bool


class Statistics(TypedDict):
    """Counts and durations for each model, as Triton gives them."""

    model_stats: list[Fields]


class IndexEntry(TypedDict):
    """One version in the repository index."""

    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class GenerateResponse(TypedDict):
    """The text that a model generated."""

    model_name: str
    model_version: str
    id: NotRequired[str]
    text_output: str


class V1Response(TypedDict, total=False):
    """The results: `predictions` for a request with `instances`, or else `outputs`."""

    predictions: list[Any]
    outputs: Any


class ModelList(TypedDict):
    """The models, in KServe's form (`models`) and in OpenAI's (`data`)."""

    models: list[str]
    object: Literal["list"]
    data: list[Fields]


class OpenAiError(TypedDict):
    """An error in OpenAI's form."""

    error: Fields


class Choices(TypedDict):
    """The reply to a completion or a chat."""

    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    choices: list[Fields]
    usage: Fields


class ResponseObject(TypedDict):
    """The reply of the Responses API. It also repeats the request's options."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Fields]
    usage: Fields


class Embeddings(TypedDict):
    """The reply to an embeddings request, with one entry of `data` for each input."""

    object: Literal["list"]
    model: str
    data: list[Fields]
    usage: dict[str, int]


class RerankError(TypedDict):
    """An error in Cohere's form (`message`) and in vLLM's (`error`)."""

    message: str
    error: Fields


class RankedDocument(TypedDict):
    """A document's position in its request, and how well it answers the query."""

    index: int
    relevance_score: float
    document: NotRequired[Fields]


class Reranked(TypedDict):
    """The reply to a rerank request. The best document is the first of `results`."""

    id: str
    model: str
    results: list[RankedDocument]
    meta: Fields
    usage: dict[str, int]


class TeiError(TypedDict):
    """An error in TEI's form."""

    error: str
    error_type: str


class TeiRank(TypedDict):
    """A text's position in its request, and its score."""

    index: int
    score: float
    text: NotRequired[str]


class TeiToken(TypedDict):
    """A token. `start` and `stop` count bytes of UTF-8, and are null if it is `special`."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class DjlError(TypedDict):
    """An error in DJL Serving's form.

    A version that generates text gives `error` in place of `type` and `message`.
    """

    code: int
    type: NotRequired[str]
    message: NotRequired[str]
    error: NotRequired[str]
