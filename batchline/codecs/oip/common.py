"""Handles what the Open Inference Protocol's REST and gRPC forms share, with their extensions."""

import base64
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import numpy as np

from batchline.codecs.tensors.elements import as_bytes
from batchline.core.config.version_config import DAY_MS
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import TEXTS, Array, Tensors, datatype_of, object_array
from batchline.core.errors import BadRequest, InvalidInput
from batchline.core.near_match import near_match

CONTENT_TYPES = ("np", "pd", "str", "base64", "datetime", "pd_json")

_RESERVED = frozenset(
    {"priority", "timeout", "headers", "binary_data_output", "content_type"}
    | {"sequence_id", "sequence_start", "sequence_end"}
)
# The most unknown names that one request may have compared with a version's parameters.
_MAX_UNKNOWN = 64


class InferRequest(msgspec.Struct, gc=False):
    """An infer request whose tensors have been decoded, from REST or gRPC.

    `outputs` maps each requested output to its parameters. If it is empty, all are wanted.
    """

    id: str | None
    tensors: Tensors
    parameters: Parameters
    outputs: dict[str, Parameters]
    # For the reply: the version of each step, if a pipeline answered.
    steps: dict[str, str] = {}
    # For the reply: the labels of each output that is asked for as a classification.
    labels: dict[str, Sequence[object]] = {}
    # For the reply: the outputs whose text is ISO 8601.
    datetimes: frozenset[str] = frozenset()

    def timeout_ms(self) -> int | None:
        """Return Triton's `timeout`, which counts microseconds, in ms. 0 means no timeout."""
        microseconds = self.parameters.get("timeout")
        if not microseconds:
            return None
        if type(microseconds) is not int or microseconds < 0:
            raise BadRequest("expected a whole number of microseconds", "parameters.timeout")
        return min(-(-microseconds // 1000), DAY_MS)

    def check_outputs(self, signature: Signature) -> None:
        """Refuse, before any work is done, what `present` could not do, and note what it needs."""
        self.datetimes = signature.datetime_outputs
        for spec in signature.outputs if self.outputs else ():
            options = self.outputs.get(spec.name, {})
            check_tensor_parameters(spec.name, options)
            classes = options.get("classification", 0)
            if type(classes) is not int or classes < 0:
                raise BadRequest("classification must be a number of classes", spec.name)
            if classes and (spec.datatype in TEXTS or spec.datatype == "BOOL"):
                raise BadRequest(f"classification needs numbers, not {spec.datatype}", spec.name)
            if classes and spec.shape:
                self.labels[spec.name] = spec.classes


class InferOutput(msgspec.Struct, gc=False):
    """One output of a reply, with the datatype and parameters that go on the wire."""

    name: str
    datatype: str
    array: Array
    parameters: Parameters


def declared_parameters(signature: Signature, given: Parameters) -> Parameters:
    """Return the parameters that the version takes.

    Other servers let callers add any, so the rest are left out, unless one looks like a slip.
    """
    if not given:
        return given
    if given.get("sequence_id"):
        raise BadRequest("stateful sequences are not supported", "parameters.sequence_id")
    declared = {spec.name for spec in signature.parameters}
    unknown = [
        name
        for name in given
        if not (name in declared or name in _RESERVED or name.startswith("triton_"))
    ]
    if signature.any_parameters:
        declared.update(unknown)
    elif slip := _first_near(unknown, declared - given.keys()):
        raise InvalidInput(f"unknown parameter; did you mean {slip[1]}?", f"parameters.{slip[0]}")
    return {name: value for name, value in given.items() if name in declared}


def refuse_misplaced_parameters(signature: Signature, unread: Collection[str]) -> None:
    """Refuse a field that the format does not read, if it was meant to set a parameter."""
    if not unread or not (signature.parameters or signature.any_parameters):
        return
    # MLflow's clients write `params`.
    meant = {"parameters", "params", *(spec.name for spec in signature.parameters)}
    if slip := _first_near(unread, meant):
        name = "NAME" if slip[1] in ("parameters", "params") else slip[1]
        where = f'a JSON body, as "parameters": {{"{name}": …}}'
        raise BadRequest(f"it is not read here; parameters go in {where}", slip[0])


def _first_near(names: Collection[str], known: Collection[str]) -> tuple[str, str] | None:
    """Return the first of `names` that is close to a known name, with that name."""
    if known and len(names) > _MAX_UNKNOWN:
        raise BadRequest(f"the request has more than {_MAX_UNKNOWN} unknown parameters or fields")
    matches = ((name, near_match(name, known)) for name in names) if known else ()
    return next(((name, match) for name, match in matches if match), None)


def wire_datatype(datatype: str) -> str:
    return "BYTES" if datatype in TEXTS else datatype


def check_tensor_parameters(name: str, parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise BadRequest("shared memory is not supported; send the data itself", name[:256])
    if parameters.get("content_type") not in (None, *CONTENT_TYPES):
        raise BadRequest(f"content_type must be one of {', '.join(CONTENT_TYPES)}", name[:256])


def add_input(tensors: Tensors, name: str, array: Array, parameters: Parameters) -> None:
    """Add a decoded input, undoing its content type. Text in other content types stays text."""
    if name in tensors:
        raise BadRequest("two inputs have this name", name[:256])
    if parameters and parameters.get("content_type") == "base64" and array.dtype == object:
        array = from_base64(array, name)
    tensors[name] = array


def from_base64(array: Array, name: str) -> Array:
    if any(element is None for element in array.flat):
        raise BadRequest("an element is null, not base64", name[:256])
    try:
        # Line breaks are allowed, as the base64 command writes them.
        plain = [base64.b64decode(b"".join(e.split()), validate=True) for e in as_bytes(array)]
    except ValueError:
        raise BadRequest("an element is not valid base64", name[:256]) from None
    return object_array(plain, array.shape)


def present(request: InferRequest, tensors: Tensors, stacked: bool) -> list[InferOutput]:
    """Return the outputs in the order and the form that the request asked for."""
    outputs = []
    for name in request.outputs or tensors:
        if name not in tensors:
            continue
        array = tensors[name]
        options = request.outputs.get(name)
        parameters = {}
        if options and options.get("classification"):
            array = _classify(
                array, options["classification"], stacked, request.labels.get(name, ())
            )
        datatype = datatype_of(array)
        if datatype in TEXTS and options and options.get("content_type") == "base64":
            array = object_array([base64.b64encode(e) for e in as_bytes(array)], array.shape)
            parameters["content_type"] = "base64"
        elif datatype == "STRING":
            parameters["content_type"] = "datetime" if name in request.datetimes else "str"
        outputs.append(InferOutput(name, wire_datatype(datatype), array, parameters))
    return outputs


def reply_parameters(request: InferRequest, outputs: Sequence[InferOutput]) -> Parameters:
    """Return the reply's parameters, which name a pipeline's steps.

    They also tell MLServer's decoders that a table was answered with a table.
    """
    table = request.parameters.get("content_type") == "pd"
    steps = {f"step:{step}": version for step, version in request.steps.items()}
    return steps | ({"content_type": "pd"} if table and outputs else {})


def _classify(array: Array, classes: int, stacked: bool, labels: Sequence[object]) -> Array:
    """Return each row's top values as `value:index[:label]`. A tie goes to the lower index."""
    rows = array.reshape(len(array) if stacked else 1, -1) if array.size else array.reshape(0, 0)
    whole = rows.dtype.kind in "iu"
    values: Any = rows if whole else rows.astype(np.float64)
    # Inverting the bits reverses the order of integers without overflow.
    best = np.argsort(~values if whole else -values, axis=1, kind="stable")[:, :classes]
    pairs = zip(np.take_along_axis(values, best, 1).flat, best.flat, strict=True)
    texts = [f"{value}:{index}" if whole else f"{value:.6f}:{index}" for value, index in pairs]
    # One number for two classes is not the first one's score.
    if labels and rows.shape[1] > 1:
        placed = zip(texts, best.ravel().tolist(), strict=True)
        texts = [f"{text}:{labels[at]}" if at < len(labels) else text for text, at in placed]
    return object_array(texts, (len(array), best.shape[1]) if stacked else (len(texts),))
