"""Runs TensorFlow SavedModels."""

import os
from pathlib import Path
from typing import Any

from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES, Datatype, Tensors
from batchline.core.errors import InvalidConfig
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description
from workers.runtimes.tabular.features import NUMBERS
from workers.runtimes.tensorflow.graph import last_operation

# Read at import. Without the first, TensorFlow takes all of a GPU's memory from other models.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_DATATYPES: dict[int, Datatype] = {
    tensorflow.as_dtype(DTYPES[name]).as_datatype_enum: name for name in NUMBERS
}


class TensorflowRuntime(BuiltIn):
    """Runs one serving signature of a SavedModel."""

    def load(self, path: Path, device: str) -> None:
        file = path / self.model
        self._device = _use_only(device)
        key, definition, graph = self._choose_signature(file)
        declared = self.config.signature
        self._inputs = _tensors(definition.inputs, declared.inputs)
        self._outputs = _tensors(definition.outputs, declared.outputs)
        self._probabilities = {
            tensor.name
            for name, tensor in self._outputs.items()
            if last_operation(graph, definition.outputs[name].name) in ("Softmax", "Sigmoid")
        }
        with tensorflow.device(self._device):
            # The function does not keep its variables alive; the loaded object does.
            self._loaded = tensorflow.saved_model.load(str(file.parent), tags=["serve"])
        self._function = self._loaded.signatures[key]

    def describe(self) -> Description:
        return Description(tuple(self._inputs.values()), tuple(self._outputs.values()))

    def gives_probabilities(self, output: str) -> bool:
        return output in self._probabilities

    def predict(self, inputs: Tensors) -> dict[str, Any]:
        with tensorflow.device(self._device):
            arguments = {
                key: tensorflow.constant(inputs[tensor.name], _string_type(tensor))
                for key, tensor in self._inputs.items()
            }
            result = self._function(**arguments)
        return {tensor.name: result[key].numpy() for key, tensor in self._outputs.items()}

    def _choose_signature(self, file: Path) -> tuple[str, Any, Any]:
        """Return the serving signature's key, its definition, and the graph that it belongs to."""
        graphs = SavedModel.FromString(file.read_bytes()).meta_graphs
        definitions = {
            key: (definition, graph.graph_def)
            for graph in graphs
            if list(graph.meta_info_def.tags) == ["serve"]
            for key, definition in graph.signature_def.items()
            if not key.startswith("__")
        }
        only = next(iter(definitions)) if len(definitions) == 1 else "serving_default"
        key = self.options.signature_key or only
        if key not in definitions:
            has = ", ".join(sorted(definitions)) or "none; save it with signatures=..."
            problem = f"the model has no serving signature {key!r}; it has {has}"
            raise InvalidConfig(problem, "runtime_options.signature_key")
        return key, *definitions[key]


def _use_only(device: str) -> str:
    """Hide every other GPU, on each of which TensorFlow would take memory. Return its name here."""
    gpus = tensorflow.config.list_physical_devices("GPU")
    chosen = [gpu for number, gpu in enumerate(gpus) if device == f"cuda:{number}"]
    if device != "cpu" and not chosen:
        problem = f"TensorFlow sees no {device}; install tensorflow[and-cuda]"
        raise InvalidConfig(f"{problem}, or use a worker with --device cpu")
    tensorflow.config.set_visible_devices(chosen, "GPU")
    return "/GPU:0" if chosen else "/CPU:0"


def _tensors(infos: Any, declared: tuple[TensorSpec, ...]) -> dict[str, ArtifactTensor]:
    """Describe a signature's tensors, by key. The key is the name, unless the config uses the
    graph's.
    """
    used = {spec.model_name for spec in declared}
    tensors = {}
    for key, info in sorted(infos.items()):
        name = info.name if info.name in used and key not in used else key
        layout = info.tensor_shape
        shape = None if layout.unknown_rank else tuple(axis.size for axis in layout.dim)
        if info.name and info.dtype == tensorflow.string.as_datatype_enum:
            # TensorFlow has one type for both; TF Serving tells them apart by this suffix.
            datatype: Datatype = "BYTES" if key.endswith("_bytes") else "STRING"
            tensors[key] = ArtifactTensor(name, datatype, shape, also=("STRING", "BYTES"))
        elif info.name and info.dtype in _DATATYPES:
            tensors[key] = ArtifactTensor(name, _DATATYPES[info.dtype], shape)
        else:
            raise InvalidConfig(f"{key} is not a dense tensor of a supported datatype")
    return tensors


def _string_type(tensor: ArtifactTensor) -> Any:
    """Return TensorFlow's string type for a text input, which an empty array would not show."""
    return tensorflow.string if tensor.also else None


RUNTIME = TensorflowRuntime
