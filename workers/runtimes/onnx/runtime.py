"""Runs ONNX models on ONNX Runtime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, load_external_data_for_model

from batchline.core.data.tensors import Datatype, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import usable_cores
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description
from workers.runtimes.onnx import graph as onnx_graph

# ONNX Runtime reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as onnxruntime

onnxruntime.disable_telemetry_events()

_RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_CUDA = "CUDAExecutionProvider"
_DATATYPES: dict[int, Datatype] = {
    TensorProto.BOOL: "BOOL",
    TensorProto.UINT8: "UINT8",
    TensorProto.UINT16: "UINT16",
    TensorProto.UINT32: "UINT32",
    TensorProto.UINT64: "UINT64",
    TensorProto.INT8: "INT8",
    TensorProto.INT16: "INT16",
    TensorProto.INT32: "INT32",
    TensorProto.INT64: "INT64",
    TensorProto.FLOAT16: "FP16",
    TensorProto.BFLOAT16: "BF16",
    TensorProto.FLOAT: "FP32",
    TensorProto.DOUBLE: "FP64",
    TensorProto.STRING: "STRING",
}
_OPTIMIZATIONS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class OnnxRuntime(BuiltIn):
    """Runs a model in ONNX Runtime. On a GPU worker it refuses to fall back to the CPU."""

    def load(self, path: Path, device: str) -> None:
        file = path / self.model
        model = onnx_graph.read_model(file)
        graph = model.graph
        self._classes = onnx_graph.output_classes(graph)
        unzipped = onnx_graph.unzip_maps(graph)
        self._probabilities = onnx_graph.probability_outputs(graph)
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {tensor.values.name for tensor in graph.sparse_initializer}
        self._inputs = [_tensor(edge, edge.name in weights) for edge in graph.input]
        self._outputs = [_tensor(edge) for edge in graph.output]
        self._widened = onnx_graph.widen_bf16(graph)
        rewritten = unzipped or self._widened
        if rewritten and _RELEASE < (1, 21):
            # Given bytes, these releases look for external data in the working directory.
            load_external_data_for_model(model, str(file.parent))
        source = model.SerializeToString() if rewritten else str(file)
        # The session makes its own copy of the weights.
        del model, graph
        self._threads = threads = self.options.threads or usable_cores()
        self._session = self._one_thread = self._open(source, file.parent, device, threads)
        # INT8 takes its scales from all that is in a call, so items must never share one.
        self.per_item = self.options.per_item or self.options.computes_in == "int8"
        if self.per_item:
            self._pool = ThreadPoolExecutor(threads if device == "cpu" else 1, "onnx")
            if device == "cpu" and threads > 1:
                self._one_thread = self._open(source, file.parent, device, 1)
        known = [tensor.name for tensor in self._outputs if tensor.datatype]
        declared = {spec.model_name for spec in self.config.signature.outputs}
        self._wanted = [name for name in known if name in declared or not declared]
        self._fetched = [self._widened.get(name, name) for name in self._wanted]

    def describe(self) -> Description:
        for tensor in self._inputs:
            if not tensor.datatype and not tensor.on_request:
                problem = f"the input {tensor.name!r} is not a tensor of a supported datatype"
                raise InvalidConfig(problem, self.model)
        notes, outputs = [], []
        inferred = {output.name: output.shape for output in self._session.get_outputs()}
        for tensor in self._outputs:
            # ONNX Runtime shows an unknown rank as no axes, as it does a scalar.
            axes = inferred[self._widened.get(tensor.name, tensor.name)]
            shape = tuple(a if isinstance(a, int) else -1 for a in axes) if axes else tensor.shape
            if tensor.datatype:
                classes = self._classes[tensor.name]
                # A support vector machine gives a number for each pair of classes.
                if shape and len(shape) > 1 and shape[-1] not in (-1, 1, len(classes)):
                    classes = ()
                outputs.append(ArtifactTensor(tensor.name, tensor.datatype, shape, classes=classes))
            else:
                notes.append(f"The output {tensor.name} is left out: it is not a plain tensor.")
        if not outputs:
            raise InvalidConfig("no output is a tensor of a supported datatype", self.model)
        first_axes = [str(edge.shape[:1]).lower() for edge in self._session.get_inputs()]
        return Description(
            tuple(self._inputs),
            tuple(outputs),
            names_batch_axis=all("batch" in axis for axis in first_axes),
            notes=tuple(notes),
        )

    def gives_probabilities(self, output: str) -> bool:
        return output in self._probabilities

    def predict(self, inputs: Tensors) -> dict[str, Any]:
        return self._run(self._session, inputs)

    def predict_each(self, items: Sequence[Tensors]) -> list[Any]:
        sizes = [sum(array.size for array in item.values()) for item in items]
        # An item to a thread wastes less than all threads on each item, if it keeps them all busy.
        fills = sum(sizes) >= self._threads * max(sizes)
        run = partial(self._run, self._one_thread if fills else self._session)
        largest_first = sorted(range(len(items)), key=sizes.__getitem__, reverse=True)
        outputs = self._pool.map(run, [items[at] for at in largest_first])
        by_position = dict(zip(largest_first, outputs, strict=True))
        return [by_position[at] for at in range(len(items))]

    def _run(self, session: Any, inputs: Tensors) -> dict[str, Any]:
        for name in self._widened.keys() & inputs.keys():
            inputs[self._widened[name]] = inputs.pop(name).astype(np.float32)
        return dict(zip(self._wanted, session.run(self._fetched, inputs), strict=True))

    def _open(self, source: str | bytes, folder: Path, device: str, threads: int) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.graph_optimization_level = _OPTIMIZATIONS[self.options.optimization]
        # Errors reach the caller as exceptions; logged too, they would flood the worker's log.
        settings.log_severity_level = 4
        # Idle threads that spin take cores from the web process and from other models.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(source, bytes):
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(folder))
        providers: list[Any] = ["CPUExecutionProvider"]
        if device != "cpu" and _CUDA in onnxruntime.get_available_providers():
            if _RELEASE >= (1, 21):
                onnxruntime.preload_dlls()
            # By default the arena doubles each time that it grows, at other models' cost.
            arena = {"arena_extend_strategy": "kSameAsRequested"}
            providers.insert(0, (_CUDA, {"device_id": int(device.removeprefix("cuda:")), **arena}))
        session = onnxruntime.InferenceSession(source, settings, providers)
        if device != "cpu" and _CUDA not in session.get_providers():
            raise InvalidConfig(
                f"ONNX Runtime did not get its CUDA provider for {device}; replace the package "
                "onnxruntime with an onnxruntime-gpu that suits this machine's CUDA, "
                "or use a worker with --device cpu"
            )
        # Otherwise an error on the GPU moves the model to the CPU for good, silently.
        session.disable_fallback()
        return session


def _tensor(edge: ValueInfoProto, on_request: bool = False) -> ArtifactTensor:
    kind = edge.type.tensor_type
    # Exporters write an open axis as a name, as nothing or as -1.
    axes = [max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in kind.shape.dim]
    shape = tuple(axes) if kind.HasField("shape") else None
    return ArtifactTensor(edge.name, _DATATYPES.get(kind.elem_type), shape, on_request=on_request)


RUNTIME = OnnxRuntime
