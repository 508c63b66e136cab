"""Reads and writes the Open Inference Protocol's gRPC infer messages, raw or typed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.codecs import protobuf
from batchline.codecs.native.json_body import MAX_PARAMETER_BYTES
from batchline.codecs.oip import common
from batchline.codecs.oip.schema import SCHEMA
from batchline.codecs.tensors.budget import SizeBudget
from batchline.codecs.tensors.elements import as_bytes, from_bytes, from_flat, to_bytes
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import BadRequest

_RAW_INPUT_TAG = 7 << 3 | 2
# For each datatype, its field of typed contents and the type of that field's elements.
TYPED: dict[str, tuple[str, Any]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    **dict.fromkeys(("BYTES", "DATETIME"), ("bytes_contents", object)),
}


class UnreadInferRequest:
    """A ModelInferRequest whose tensors are not yet read. Raw contents stay in `data`."""

    def __init__(self, data: bytes) -> None:
        view = memoryview(data)
        self._raw = []
        rest = []
        for tag, start, value, end in protobuf.outer_fields(data):
            if tag == _RAW_INPUT_TAG:
                self._raw.append(view[value:end])
            else:
                rest.append(view[start:end])
        self._message = protobuf.parse(SCHEMA.ModelInferRequest, b"".join(rest))
        self.model: str = self._message.model_name
        self.version: str = self._message.model_version
        self.id: str = self._message.id
        self.size = len(data)

    def read(self, limits: Limits) -> common.InferRequest:
        """Decode the tensors, after checking their declared sizes against the limits."""
        inputs = self._message.inputs
        budget = SizeBudget(limits, len(inputs))
        if self._raw and len(self._raw) != len(inputs):
            raise BadRequest(
                f"expected an entry for each of {len(inputs)} inputs, got {len(self._raw)}",
                "raw_input_contents",
            )
        tensors: Tensors = {}
        for index, tensor in enumerate(inputs):
            name = tensor.name
            budget.claim(name, tensor.datatype, tensor.shape)
            options = _read_parameters(tensor.parameters)
            common.check_tensor_parameters(name, options)
            if not self._raw:
                array = _read_typed(tensor)
            elif tensor.contents.ListFields():
                raise BadRequest("has contents although raw_input_contents is set", name[:256])
            else:
                array = from_bytes(self._raw[index], name, tensor.datatype, tensor.shape[:])
            common.add_input(tensors, name, array, options)
        outputs = {o.name: _read_parameters(o.parameters) for o in self._message.outputs}
        parameters = _read_parameters(self._message.parameters)
        return common.InferRequest(self.id, tensors, parameters, outputs)

    def response(
        self,
        request: common.InferRequest,
        model: str,
        version: int,
        outputs: Sequence[common.InferOutput],
    ) -> Any:
        """Return a ModelInferResponse: typed if the request was and all outputs can be, or raw."""
        message = SCHEMA.ModelInferResponse(
            model_name=model, model_version=str(version), id=self.id
        )
        _write_parameters(message.parameters, common.reply_parameters(request, outputs))
        typed = not self._raw and all(output.datatype in TYPED for output in outputs)
        for output in outputs:
            array = output.array
            tensor = message.outputs.add(
                name=output.name, datatype=output.datatype, shape=array.shape
            )
            _write_parameters(tensor.parameters, output.parameters)
            if typed:
                values = as_bytes(array) if array.dtype == object else array.ravel().tolist()
                getattr(tensor.contents, TYPED[output.datatype][0]).extend(values)
            else:
                message.raw_output_contents.append(to_bytes(array))
        return message


def _read_typed(tensor: Any) -> Array:
    name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
    count = math.prod(shape)
    if datatype not in TYPED:
        raise BadRequest(f"{datatype} has no typed contents; use raw_input_contents", name[:256])
    field, dtype = TYPED[datatype]
    values = getattr(tensor.contents, field)
    if len(values) != count:
        raise BadRequest(
            f"shape {shape} takes {count} values in {field}, got {len(values)}", name[:256]
        )
    # The signature checks a DATETIME, since only it knows whether one may be missing.
    return from_flat(np.fromiter(values, dtype, count), name, common.wire_datatype(datatype), shape)


def _read_parameters(entries: Any) -> Parameters:
    parameters = {}
    size = 0
    for name in entries:
        size += len(name) + entries[name].ByteSize() + 1
        if size > MAX_PARAMETER_BYTES:
            raise BadRequest(f"longer than {MAX_PARAMETER_BYTES} bytes", "parameters")
        for _, value in entries[name].ListFields():
            if isinstance(value, float) and not math.isfinite(value):
                raise BadRequest("expected a finite number", f"parameters.{name[:256]}")
            parameters[name] = value
    return parameters


def _write_parameters(entries: Any, parameters: dict[str, str]) -> None:
    for name, value in parameters.items():
        entries[name].string_param = value
