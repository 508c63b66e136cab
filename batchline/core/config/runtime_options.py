"""Defines the `runtime_options` of the built-in runtimes."""

from typing import Annotated, Literal

from msgspec import Meta

from batchline.core.config.options import Options

Threads = Annotated[int, Meta(ge=1, le=1024, description="CPU threads for one call of the model")]


class FileOptions(Options, frozen=True):
    """The options of a runtime that loads one of a version's files."""

    file: Annotated[str, Meta(description="The model's file, where there are several")] | None = (
        None
    )


class ThreadOptions(FileOptions, frozen=True):
    """The options of a runtime whose CPU threads can be set."""

    threads: Threads | None = None


Value = str | int | float | bool
Classes = Annotated[tuple[Value, ...], Meta(description="A classifier's classes, in order")]
Categories = Annotated[
    dict[str, tuple[str | int, ...]],
    Meta(description="XGBoost: each column's categories in order, where the model lacks them"),
]
CategoryColumns = Annotated[
    tuple[str, ...], Meta(description="LightGBM: the columns that had the dtype category")
]

ConvertedFile = Annotated[
    str, Meta(description="The file in which optimize put the converted model")
]


class SklearnOptions(FileOptions, frozen=True):
    """The options of the `sklearn` runtime."""

    categories: Categories = {}
    category_columns: CategoryColumns = ()
    polars: Annotated[bool, Meta(description="Whether the model takes a polars frame")] = False
    converted: ConvertedFile | None = None


class XgboostOptions(ThreadOptions, frozen=True):
    """The options of the `xgboost` runtime."""

    classes: Classes = ()
    categories: Categories = {}
    missing: Annotated[float, Meta(description="The number that meant missing")] | None = None
    converted: ConvertedFile | None = None


class LightgbmOptions(ThreadOptions, frozen=True):
    """The options of the `lightgbm` runtime."""

    classes: Classes = ()
    category_columns: CategoryColumns = ()
    converted: ConvertedFile | None = None


class CatboostOptions(ThreadOptions, frozen=True):
    """The options of the `catboost` runtime."""

    converted: ConvertedFile | None = None


class OnnxOptions(ThreadOptions, frozen=True):
    """The options of the `onnx` runtime."""

    optimization: Literal["none", "basic", "extended", "all"] = "all"
    per_item: Annotated[
        bool, Meta(description="Run each item of a batch in a call of its own, several at once")
    ] = False
    computes_in: Annotated[
        Literal["int8", "fp16"] | None,
        Meta(
            description="What the graph was converted to, which sets how far its answers may vary"
        ),
    ] = None


class TensorflowOptions(FileOptions, frozen=True):
    """The options of the `tensorflow` runtime."""

    signature_key: Annotated[str, Meta(description="Default: serving_default")] | None = None


# A number of items, and then the length of each open axis.
GraphShape = Annotated[
    tuple[Annotated[int, Meta(ge=1, le=65_536)], ...], Meta(min_length=1, max_length=8)
]


class TorchOptions(ThreadOptions, frozen=True):
    """The options of the `pytorch` runtime."""

    precision: Literal["fp32", "fp16", "bf16"] | None = None
    cuda_graphs: Annotated[
        tuple[GraphShape, ...],
        Meta(max_length=64, description="GPU: shapes to compile for, such as [8, 128] for a text"),
    ] = ()


Task = Literal[
    "text-classification", "text-embedding", "reranking", "token-classification",
    "image-classification", "object-detection", "image", "text-generation",
    "automatic-speech-recognition",
]  # fmt: skip


class TransformersOptions(TorchOptions, frozen=True):
    """The options of the `transformers` runtime."""

    task: Annotated[Task, Meta(description="Default: from its architecture and files")] | None = (
        None
    )
    max_cache_tokens: Annotated[
        int, Meta(ge=2, le=2**30, description="Generation: tokens of all running sequences")
    ] = 16_384
    prefill_tokens: Annotated[
        int, Meta(ge=1, le=2**20, description="Generation: tokens of prompts read in one tick")
    ] = 256
    prefix_cache: Annotated[
        bool, Meta(description="Generation: reuse the start of a key's earlier prompts")
    ] = True
    max_audio_seconds: Annotated[
        int, Meta(ge=1, le=86_400, description="Speech: the length of the longest recording")
    ] = 14_400


class GgufOptions(ThreadOptions, frozen=True):
    """The options of the `gguf` runtime."""

    slots: Annotated[int, Meta(ge=1, le=256, description="Sequences that run at once")] = 4
    context_tokens: (
        Annotated[
            int,
            Meta(ge=256, le=2**22, description="Of one sequence. Default: up to 8,192"),
        ]
        | None
    ) = None
    gpu_layers: (
        Annotated[int, Meta(ge=0, le=10_000, description="Layers on the GPU. Default: all")] | None
    ) = None
