"""Reads a model's config.json and labels, and chooses its output, for the built-in translators."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS
from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, read_json, read_text


class ModelConfig(msgspec.Struct):
    """The keys of a Hugging Face config.json that matter outside the model."""

    model_type: str = ""
    id2label: dict[str, str | int] | None = None
    problem_type: str | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def reranker_activation(self) -> str | None:
        """Return the name of the class that sentence-transformers would apply to a score."""
        name = self.sentence_transformers.get("activation_fn")
        return str(name) if name else self.sbert_ce_default_activation_function


def read_model_config(folder: Path) -> ModelConfig:
    return read_json(find_file(folder, "config.json"), ModelConfig)


def read_labels(folder: Path) -> tuple[str, ...]:
    """Return the classes' names from config.json, or else labels.txt, or else nothing."""
    if named := read_model_config(folder).id2label:
        numbers = [str(number) for number in range(len(named))]
        if set(named) != set(numbers):
            raise InvalidConfig(f"id2label must count from 0 to {len(named) - 1}", "config.json")
        return tuple(str(named[number]) for number in numbers)
    file = find_file(folder, "labels.txt")
    text = read_text(file).rstrip() if file else ""
    return tuple(line.strip() for line in text.split("\n")) if text else ()


def choose_output(
    model: Signature, chosen: str | None, ranks: Sequence[int], usual: Sequence[str]
) -> TensorSpec:
    """Return the float output that the user chose, or one with a usual name, or the only one."""
    fitting = {s.name: s for s in model.outputs if s.datatype in FLOATS and len(s.shape) in ranks}
    for name in [chosen] if chosen else usual:
        if name in fitting:
            return fitting[name]
    if len(fitting) == 1 and not chosen:
        return next(iter(fitting.values()))
    axes = " or ".join(map(str, ranks))
    raise InvalidConfig(
        f"name an output of floats with {axes} axes; the model has {listed(model.outputs)}",
        "translator.options.output",
    )


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name} ({spec})" for spec in specs[:20]) or "none"


def bad_option(name: str, message: str) -> InvalidConfig:
    return InvalidConfig(message, f"translator.options.{name}")
