"""Offers the ways to serve one ONNX graph: as it is, an item to a call, in INT8 and in FP16."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, STACK
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors
from workers.optimization.converters.encoders import int8
from workers.optimization.interface import Candidate, Converted, Original, Unfit

FILE = "optimized.onnx"
_KEPT_OPTIONS = ("threads", "optimization")
# Half of the fewest that a loss is judged on, so that the check also sees items that set no scale.
_CALIBRATION_ITEMS = 16


@dataclass(frozen=True)
class OnnxCandidates:
    """Writes the original as versions of the `onnx` runtime."""

    original: Original
    # Returns a new copy of the model's graph with its weights, or raises Unfit.
    read: Callable[[], onnx.ModelProto]
    # The original's files that the graph replaces.
    replaces: Collection[str]

    def plain(self) -> Candidate:
        return Candidate("onnx", self._write)

    def variants(self) -> Iterator[Candidate]:
        config = self.original.version.config
        pads = (config.batchifier or STACK).name == "pad" and self.original.version.max_items > 1
        if pads and self.original.device == "cpu" and not config.runtime_options.get("per_item"):
            yield Candidate("onnx-per-item", lambda folder: self._write(folder, per_item=True))
        yield Candidate("onnx-int8", self._write_int8, lossy=True)
        yield Candidate("onnx-fp16", self._write_fp16, lossy=True)

    def _write(self, folder: Path, **options: Any) -> Converted:
        model = self.read()
        converted = self._prepare(model, folder, options)
        int8.save(model, folder / FILE)
        return converted

    def _write_int8(self, folder: Path) -> Converted:
        if self.original.device != "cpu":
            raise Unfit("ONNX Runtime's INT8 operators are for CPUs; a GPU gains from FP16 instead")
        model = self.read()
        converted = self._prepare(model, folder, {"computes_in": "int8"})
        # The quantizer infers the shapes again, and refuses any that it would have put otherwise.
        del model.graph.value_info[:]
        items = self._items()[:_CALIBRATION_ITEMS]
        if int8.is_convolutional(model):
            int8.quantize_convolutions(model, items, folder / FILE)
            note = f"Its convolutions are in INT8, with the ranges of the first {len(items)} items."
        else:
            int8.quantize_products(model, items, folder / FILE)
            note = "Its matrix products are in INT8, scaled for each item by itself."
        int8.keep_nans(folder / FILE, self._spoiled_by_nan(items[0]))
        return Converted(converted.config, (note,))

    def _spoiled_by_nan(self, item: Tensors) -> dict[str, list[str]]:
        """Return, for each input in which a caller may send NaN, the outputs that are then NaN."""
        executor, found = self.original.executor, {}
        for spec in () if executor.translator else executor.version.config.signature.inputs:
            name = spec.model_name
            if name in item and item[name].dtype == np.float32:
                inputs = {key: array.copy() for key, array in item.items()}
                inputs[name].flat[:1] = np.nan
                # A model may refuse a NaN.
                with suppress(Exception):
                    outputs = executor.runtime.predict(inputs).items()
                    found[name] = [
                        key for key, a in outputs if a.dtype == np.float32 and np.isnan(a).all()
                    ]
        return found

    def _write_fp16(self, folder: Path) -> Converted:
        if self.original.device == "cpu":
            raise Unfit("on a CPU, ONNX Runtime would convert most of FP16 back to FP32")
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = self.read()
        converted = self._prepare(model, folder, {"computes_in": "fp16"})
        halved = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
        # The casts were added at the end.
        halved.topological_sort()
        int8.save(halved.model, folder / FILE)
        return converted

    def _prepare(self, model: onnx.ModelProto, folder: Path, options: dict[str, Any]) -> Converted:
        """Copy the files that stay, such as the translator's, and return the candidate's config."""
        original, config = self.original, self.original.version.config
        original.copy_files(folder, {*self.replaces, FILE, f"{FILE}.data"})
        kept = {key: value for key, value in config.runtime_options.items() if key in _KEPT_OPTIONS}
        options = kept | {"file": FILE} | options
        signature = config.signature if config.runtime == "onnx" else self._signature(model)
        return Converted(
            replace(config, runtime="onnx", runtime_options=options, signature=signature)
        )

    def _signature(self, model: onnx.ModelProto) -> Signature:
        """Return the model's signature with any size of image that the exporter has fixed.

        Raise Unfit if it has fixed an axis whose length callers choose.
        """
        version = self.original.version
        config, edges = version.config, {edge.name: edge for edge in model.graph.input}
        translated = (config.translator or RAW).name != RAW.name

        def fitted(spec: TensorSpec) -> TensorSpec:
            if spec.model_name not in edges:
                return spec
            axes = edges[spec.model_name].type.tensor_type.shape.dim
            shape = tuple(axis.dim_value or -1 for axis in axes)
            if not version.whole_tensors:
                if shape[0] != -1 and version.max_items > 1:
                    raise Unfit("the exporter could not keep the batch axis open")
                shape = shape[1:]
            if all(
                theirs in (-1, ours) for ours, theirs in zip(spec.model_shape, shape, strict=True)
            ):
                return spec
            sizes = {batch[spec.model_name].shape[1:] for batch in self.original.batches}
            if not (translated and len(shape) == 3 and sizes == {shape}):
                raise Unfit(f"the exporter could not keep the axes of {spec.name!r} open")
            return replace(spec, shape=shape)

        return replace(config.signature, inputs=tuple(map(fitted, config.signature.inputs)))

    def _items(self) -> list[Tensors]:
        """Return the model's inputs for each of the original's items."""
        if self.original.version.whole_tensors:
            return list(self.original.batches)
        return [
            {name: array[row : row + 1] for name, array in batch.items()}
            for batch in self.original.batches
            for row in range(len(next(iter(batch.values()))))
        ]
