"""The JSON of the routes in `protocols`, down to the fields that their callers rely on."""

from typing import Any, Literal, NotRequired, TypedDict

from batchline.core.data.tensors import Datatype

Fields = dict[str, Any]


class Readiness(TypedDict):
    status: Literal["ready", "not ready"]
    database: bool
    redis: bool
    worker: bool


class Installation(TypedDict):
    models: list[Fields]
    workers: list[Fields]
    queues: list[Fields]
    problems: list[str]


class TextError(TypedDict):
    error: str


class TensorMetadata(TypedDict):
    name: str
    datatype: Datatype
    shape: list[int]


class Tensor(TensorMetadata):
    """The first axis counts items. `data` is flat or nested."""

    data: NotRequired[list[Any]]
    parameters: NotRequired[Fields]


class WantedOutput(TypedDict):
    name: str
    parameters: NotRequired[Fields]


class InferRequest(TypedDict):
    inputs: list[Tensor]
    id: NotRequired[str]
    outputs: NotRequired[list[WantedOutput]]
    parameters: NotRequired[Fields]


class InferResponse(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    outputs: list[Tensor]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class ModelReady(TypedDict):
    name: str
    ready: bool


class Statistics(TypedDict):
    model_stats: list[Fields]


class IndexRequest(TypedDict, total=False):
    ready: bool


class IndexEntry(TypedDict):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class GenerateRequest(TypedDict):
    text_input: str
    id: NotRequired[str]
    parameters: NotRequired[Fields]


class GenerateResponse(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    text_output: str


class V1Request(TypedDict, total=False):
    """`instances` has an entry an item; `inputs` has a column a tensor."""

    instances: list[Any]
    inputs: Any
    signature_name: str


class V1Response(TypedDict, total=False):
    predictions: list[Any]
    outputs: Any


class ModelList(TypedDict):
    models: list[str]
    object: Literal["list"]
    data: list[Fields]


class OpenAiError(TypedDict):
    error: Fields


class Choices(TypedDict):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    choices: list[Fields]
    usage: dict[str, int]


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Fields]
    usage: dict[str, int]


class DjlError(TypedDict):
    """A version that generates text gives `error` in place of `type` and `message`."""

    code: int
    type: NotRequired[str]
    message: NotRequired[str]
    error: NotRequired[str]
