"""The `runtime_options` of the built-in runtimes."""

from typing import Annotated, Literal

from msgspec import Meta

from batchline.core.config.options import Options

Threads = Annotated[int, Meta(ge=1, le=1024, description="CPU threads for one call of the model")]


class FileOptions(Options, frozen=True):
    file: Annotated[str, Meta(description="The model's file, where there are several")] | None = (
        None
    )


class ThreadOptions(FileOptions, frozen=True):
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


class SklearnOptions(FileOptions, frozen=True):
    categories: Categories = {}
    category_columns: CategoryColumns = ()


class XgboostOptions(ThreadOptions, frozen=True):
    classes: Classes = ()
    categories: Categories = {}
    missing: Annotated[float, Meta(description="The number that meant missing")] | None = None


class LightgbmOptions(ThreadOptions, frozen=True):
    classes: Classes = ()
    category_columns: CategoryColumns = ()


class OnnxOptions(ThreadOptions, frozen=True):
    optimization: Literal["none", "basic", "extended", "all"] = "all"


class TensorflowOptions(FileOptions, frozen=True):
    signature_key: Annotated[str, Meta(description="Default: serving_default")] | None = None


class TorchOptions(ThreadOptions, frozen=True):
    precision: Literal["fp32", "fp16", "bf16"] | None = None


Task = Literal[
    "text-classification", "text-embedding", "reranking", "token-classification",
    "image-classification", "object-detection", "image", "text-generation",
]  # fmt: skip


class TransformersOptions(TorchOptions, frozen=True):
    task: Annotated[Task, Meta(description="Default: from its architecture and files")] | None = (
        None
    )
    max_cache_tokens: Annotated[
        int, Meta(ge=2, le=2**30, description="Generation: tokens of all running sequences")
    ] = 16_384
    prefill_tokens: Annotated[
        int, Meta(ge=1, le=2**20, description="Generation: tokens of prompts read in one tick")
    ] = 256
