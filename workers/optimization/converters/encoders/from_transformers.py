"""Converts a version of the `transformers` runtime that does not generate text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from batchline.core.config.hub_files import INDEX
from batchline.translators.text.tokenizer import read_max_tokens
from workers.optimization.converters.encoders.probing import probes
from workers.optimization.converters.encoders.torch_candidates import (
    torch_candidates,
    usual_lengths,
)
from workers.optimization.interface import Candidate, Original, Unfit
from workers.runtimes.transformers.files import find_weights
from workers.runtimes.transformers.packing import first_tokens_only
from workers.runtimes.transformers.runtime import TransformersRuntime

__all__ = ["candidates", "probes"]

_GRAPH_LENGTHS = (16, 32, 64, 128, 256, 512)


def candidates(original: Original) -> Iterator[Candidate]:
    runtime = cast(TransformersRuntime, original.executor.runtime)
    if runtime.generating:
        raise Unfit("it generates text, and only models that answer in one call are converted")
    folder = (original.folder / runtime.model).parent
    files = [*find_weights(folder), folder / INDEX]
    weights = {file.relative_to(original.folder).as_posix() for file in files}
    takes_text = runtime.task.main_input == "input_ids"
    lengths = partial(_text_lengths, original, folder) if takes_text else None
    export = partial(_export, original, runtime)
    return torch_candidates(original, export, weights, lengths or partial(usual_lengths, original))


class _Outputs(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """A model that returns only what its task serves."""

    def __init__(self, runtime: TransformersRuntime) -> None:
        super().__init__()
        # The served one may be on a GPU, or have hooks that skip padding.
        self.model = runtime.read_module(torch.float32)
        first_tokens_only(self.model, lambda hidden: hidden[:, :1])
        self._pick = runtime.task.outputs

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._pick(self.model(**inputs, return_dict=True))


def _export(original: Original, runtime: TransformersRuntime, file: Path) -> None:
    # The exporter fixes an axis of length 1, and may tie two that have the same length.
    if runtime.task.main_input == "input_ids":
        inputs = {name: torch.ones(2, 7, dtype=torch.int64) for name in original.batches[0]}
        # With nothing to hide, transformers could leave the mask out.
        inputs["attention_mask"][1, -2:] = 0
        free: tuple[int, ...] = (0, 1)
    else:
        inputs = {name: torch.ones(2, *a.shape[1:]) for name, a in original.batches[0].items()}
        free = (0, 2, 3)
    module = _Outputs(runtime).eval()
    axes = {name: dict.fromkeys(free, torch.export.Dim.AUTO) for name in inputs}
    program = torch.export.export(module, (inputs,), dynamic_shapes=(axes,), strict=False)
    outputs = program.call_spec.out_spec.context
    exported: Any = torch.onnx.export(
        program, (), input_names=list(inputs), output_names=outputs, dynamo=True, verbose=False
    )
    exported.save(file, external_data=True)


def _text_lengths(original: Original, folder: Path) -> list[tuple[int, ...]]:
    if original.version.inspection.runs_alone:
        raise Unfit("it is not shown to ignore padding, which CUDA graphs need")
    longest = read_max_tokens(folder)
    return sorted({(min(length, longest),) for length in _GRAPH_LENGTHS})
