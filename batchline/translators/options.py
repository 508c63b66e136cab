"""Defines the built-in translators' options. What is left out is read from the version's files."""

import math
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.data.tensors import Datatype

Length = Annotated[int, Meta(ge=1, le=16_384)]
Labels = Annotated[
    tuple[str, ...],
    Meta(description="The classes' names, in order. Default: from config.json or labels.txt"),
]
Output = Annotated[str | None, Meta(description="The model's output to read, where it has several")]
Activation = Annotated[
    Literal["softmax", "sigmoid", "none"] | None,
    Meta(
        description="Turns the model's output into scores; none if it gives probabilities. "
        "Default: from the model's graph or a trial"
    ),
]
TopK = Annotated[int, Meta(ge=1, description="How many labels an item gets, unless it asks")]


class ImageOptions(Options, frozen=True):
    """The options of the `image` translator, which the other image translators share."""

    resize: Annotated[
        tuple[Length, ...] | None,
        Meta(description="One number for the shorter side, or height and width; [] for none"),
    ] = None
    max_side: Annotated[
        Length | None, Meta(description="Limits the longer side, when resize is one number")
    ] = None
    multiple_of: Annotated[
        Length | None,
        Meta(description="Rounds both sides down to a multiple, when resize is one number"),
    ] = None
    letterbox: Annotated[
        bool | None,
        Meta(description="Keep the proportions within height and width, and add grey bars"),
    ] = None
    crop: Annotated[
        tuple[Length, ...] | None,
        Meta(description="Centre crop after resizing: one side, or height and width; [] for none"),
    ] = None
    resample: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None,
        Meta(description="The filter that resizes. Default: bilinear"),
    ] = None
    scale: Annotated[
        float | None,
        Meta(description="Multiplies pixels of 0 to 255. Default: 1/255 for a model of floats"),
    ] = None
    mean: Annotated[
        tuple[float, ...] | None, Meta(description="Subtracted from each channel, after scale")
    ] = None
    std: Annotated[
        tuple[Annotated[float, Meta(gt=0)], ...] | None,
        Meta(description="Divides each channel, after mean"),
    ] = None
    layout: Annotated[
        Literal["CHW", "HWC"] | None,
        Meta(description="Channels first or last. Default: from the model's shape"),
    ] = None
    channels: Annotated[
        Literal["RGB", "BGR", "L"] | None,
        Meta(description="The channels' order, or L for grey. Default: from the model's shape"),
    ] = None
    alpha: Annotated[
        Literal["drop", "white", "black"] | None,
        Meta(
            description="What transparent pixels are laid on; drop keeps their hidden colour. "
            "Default: white, or black for an image that would vanish on white"
        ),
    ] = None
    max_pixels: Annotated[
        int, Meta(ge=1, le=170_000_000, description="Larger images are refused before decoding")
    ] = 64_000_000

    def __post_init__(self) -> None:
        for name in ("resize", "crop"):
            if len(getattr(self, name) or ()) > 2:
                raise ValueError(f"{name} is one number, or height and width")
        for name in ("mean", "std"):
            if len(getattr(self, name) or ()) not in (0, 1, 3):
                raise ValueError(f"{name} is one number, or three")
        if not all(map(math.isfinite, [self.scale or 0, *(self.mean or ()), *(self.std or ())])):
            raise ValueError("scale, mean and std must be finite")


class ImageClassificationOptions(ImageOptions, frozen=True):
    """The options of the `image-classification` translator."""

    labels: Labels = ()
    top_k: TopK = 5
    activation: Activation = None
    output: Output = None


class ObjectDetectionOptions(ImageOptions, frozen=True):
    """The options of the `object-detection` translator."""

    labels: Labels = ()
    threshold: Annotated[
        float, Meta(ge=0, le=1, description="Boxes must score above this, unless an item asks")
    ] = 0.5
    format: Annotated[
        Literal["detr", "yolo", "boxes"] | None,
        Meta(description="How the model writes its boxes. Default: from its outputs"),
    ] = None
    iou: Annotated[
        float,
        Meta(ge=0, le=1, description="For yolo: drop a box that overlaps a better one by more"),
    ] = 0.7


class TextOptions(Options, frozen=True):
    """The options that all text translators share."""

    tokenizer: Annotated[
        str | None, Meta(description="The tokenizer's file. Default: tokenizer.json or vocab.txt")
    ] = None
    max_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)] | None,
        Meta(description="The most tokens that the model takes. Default: from its files"),
    ] = None
    truncation: Annotated[
        Literal["error", "end", "start"],
        Meta(description="For a longer text: refuse it, or cut off its end or its start"),
    ] = "error"
    output: Output = None


class TextClassificationOptions(TextOptions, frozen=True):
    """The options of the `text-classification` translator."""

    pairs: Annotated[bool, Meta(description="An item is two texts: text and text_pair")] = False
    labels: Labels = ()
    top_k: TopK = 5
    activation: Activation = None


class TextEmbeddingOptions(TextOptions, frozen=True):
    """The options of the `text-embedding` translator."""

    pooling: Annotated[
        Literal["mean", "cls", "max", "last"] | None,
        Meta(description="Makes one vector of the tokens'. Default: from the files"),
    ] = None
    normalize: Annotated[
        bool | None, Meta(description="Scale each vector to length 1. Default: from the files")
    ] = None
    dimensions: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Keep only this many numbers of each vector, as truncate_dim does"),
    ] = None
    prefix: Annotated[
        str | None, Meta(description="Put before each text, as 'query: ' is for E5 models")
    ] = None


class RerankingOptions(TextOptions, frozen=True):
    """The options of the `reranking` translator."""

    activation: Annotated[
        Literal["sigmoid", "none"] | None,
        Meta(description="Applied to the score. Default: decided at registration"),
    ] = None


class TokenClassificationOptions(TextOptions, frozen=True):
    """The options of the `token-classification` translator."""

    labels: Labels = ()
    activation: Activation = None
    aggregation: Annotated[
        Literal["simple", "first", "none"],
        Meta(
            description="Join tokens into spans by their own labels, by their word's first, or not"
        ),
    ] = "simple"
    ignore: Annotated[tuple[str, ...], Meta(description="Labels to leave out")] = ("O",)


class Column(Options, frozen=True):
    """Declares one column for the `table` translator: its type, categories and missing values."""

    name: Annotated[str, Meta(min_length=1, max_length=256, description="What callers call it")]
    datatype: Annotated[
        Datatype | None, Meta(description="What callers send. Default: what the model takes")
    ] = None
    categories: Annotated[
        tuple[str | int, ...],
        Meta(description="The values that it may hold, in their codes' order"),
    ] = ()
    one_hot: Annotated[
        bool, Meta(description="Give the model a 0 or 1 for each category, instead of a code")
    ] = False
    unknown: Annotated[
        Literal["error", "missing"], Meta(description="What any other category counts as")
    ] = "error"
    optional: Annotated[
        bool, Meta(description="It may be missing: left out, null, NaN, or one of `missing`")
    ] = False
    missing: Annotated[
        tuple[int | float | str, ...],
        Meta(description="Values that mean missing, such as -999 or NA"),
    ] = ()
    fill: Annotated[
        int | float | str | None, Meta(description="What a missing value becomes. Default: NaN")
    ] = None

    def __post_init__(self) -> None:
        if len(set(self.categories)) < len(self.categories):
            raise ValueError(f"column {self.name}: a category is repeated")
        if len(set(map(type, self.categories))) > 1:
            raise ValueError(f"column {self.name}: categories are all texts or all integers")
        if not self.categories and (self.one_hot or self.unknown != "error"):
            raise ValueError(f"column {self.name}: one_hot and unknown need categories")
        if self.categories and self.fill is not None and self.fill not in self.categories:
            raise ValueError(f"column {self.name}: fill must be one of its categories")

    @property
    def may_be_missing(self) -> bool:
        return self.optional or bool(self.missing) or self.fill is not None


class TableOptions(Options, frozen=True):
    """The options of the `table` translator."""

    columns: Annotated[
        tuple[str | Column, ...],
        Meta(description="In the model's order: a name, or a name with categories and so on"),
    ] = ()
    labels: Annotated[
        tuple[str, ...], Meta(description="The classes' names, in order; none for a regression")
    ] = ()
    activation: Activation = None
    output: Output = None

    def __post_init__(self) -> None:
        names = Counter(c if isinstance(c, str) else c.name for c in self.columns)
        for name, count in names.items():
            if count > 1:
                raise ValueError(f"{count} columns are named {name!r}")
            if not 1 <= len(name) <= 256:
                raise ValueError("a column's name has 1 to 256 characters")
