"""Reads and writes the Open Inference Protocol over HTTP: JSON, then Triton's binary tensors."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import replace

from batchline.codecs import loose_json
from batchline.codecs.native.json_body import read_parameters
from batchline.codecs.oip import common
from batchline.codecs.tensors import json_sizes, json_tensors
from batchline.codecs.tensors.budget import SizeBudget
from batchline.codecs.tensors.elements import as_bytes, from_bytes, from_flat, to_bytes
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import (
    DTYPES,
    FLOATS,
    TEXTS,
    Array,
    Misfit,
    Tensors,
)
from batchline.core.errors import BadRequest

LENGTH_HEADER = "Inference-Header-Content-Length"


class TensorParameters(msgspec.Struct, gc=False, omit_defaults=True):
    """The parameters of one tensor that the server reads. It ignores all others."""

    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: int | None = None
    content_type: str | None = None
    shared_memory_region: str | None = None


class InputTensor(msgspec.Struct, gc=False):
    """An input of an infer request. Its `data` is decoded after its size is checked."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Raw = Raw()
    parameters: TensorParameters | None = None


class RequestedOutput(msgspec.Struct, gc=False):
    """An output that an infer request asks for."""

    name: str
    parameters: TensorParameters | None = None


class InferBody(msgspec.Struct, gc=False):
    """The JSON of an infer request."""

    inputs: list[InputTensor]
    id: Annotated[str, Meta(max_length=4096)] | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: Raw = Raw()


class _Shaped(msgspec.Struct, gc=False):
    name: str
    shape: Raw


class _Outline(msgspec.Struct, gc=False):
    inputs: list[_Shaped]


_REQUEST = msgspec.json.Decoder(InferBody)
_OUTLINE = msgspec.json.Decoder(_Outline)
_SMALL_BYTES = 2**20
_ELIDED = Raw()
_encode = msgspec.json.Encoder().encode


def read_request(body: bytes, json_length: int | None, limits: Limits) -> common.InferRequest:
    """Decode an infer request. Binary tensors are views of `body`.

    `json_length` is the value of LENGTH_HEADER, if the request has that header.
    """
    position = len(body) if json_length is None else json_length
    if position > len(body):
        raise BadRequest(f"is {position}, but the body has {len(body)} bytes", LENGTH_HEADER)
    if position > _SMALL_BYTES:
        _check_sizes(body[:position], limits)
    request = loose_json.decode(body[:position], _REQUEST)
    return _read_tensors(request, memoryview(body)[position:], limits)


def _read_tensors(request: InferBody, binary: memoryview, limits: Limits) -> common.InferRequest:
    """Decode the inputs of a request, from its JSON and from the bytes that follow that."""
    position = 0
    parameters = read_parameters(request.parameters, limits) if request.parameters else {}
    budget = SizeBudget(limits, len(request.inputs))
    tensors: Tensors = {}
    counted = json_sizes.Values(limits)
    for tensor in request.inputs:
        name = tensor.name
        count = budget.claim(name, tensor.datatype, tensor.shape)
        options = {}
        if tensor.parameters:
            options = msgspec.to_builtins(tensor.parameters)
            common.check_tensor_parameters(name, options)
        size = options.get("binary_data_size")
        if size is None:
            from_mlserver = "content_type" in options or "content_type" in parameters
            array = _read_data(tensor, count, limits, counted, from_mlserver)
        elif tensor.data and tensor.data != Raw(b"null"):
            raise BadRequest("has both data and binary_data_size", name[:256])
        elif size > len(binary) - position:
            raise BadRequest(
                f"binary_data_size is {size}, but {len(binary) - position} bytes are left after "
                f"the JSON, whose length the header {LENGTH_HEADER} gives",
                name[:256],
            )
        else:
            data = binary[position : position + size]
            array = from_bytes(data, name, tensor.datatype, tensor.shape)
            position += size
        common.add_input(tensors, name, array, options)
    if position != len(binary):
        raise BadRequest(f"{len(binary) - position} bytes follow the last binary tensor")
    outputs: dict[str, Parameters] = {
        output.name: msgspec.to_builtins(output.parameters) if output.parameters else {}
        for output in request.outputs or ()
    }
    return common.InferRequest(request.id, tensors, parameters, outputs)


def read_raw_request(
    body: bytes, inputs: Sequence[TensorSpec], stacked: bool, limits: Limits
) -> common.InferRequest:
    """Decode a body that has no JSON at all, as the bytes of one item's only input."""
    if len(inputs) != 1 or inputs[0].shape.count(-1) > 1:
        raise BadRequest(
            "0 needs a version with one input, of one free axis at most", LENGTH_HEADER
        )
    spec = inputs[0]
    fixed = math.prod(length for length in spec.shape if length != -1)
    count = 1 if spec.datatype in TEXTS else len(body) // DTYPES[spec.datatype].itemsize
    shape = [1] * stacked + [count // (fixed or 1) if n == -1 else n for n in spec.shape]
    SizeBudget(limits, 1).claim(spec.name, spec.datatype, shape)
    if spec.datatype in TEXTS:
        array = from_flat([body], spec.name, "BYTES", shape)
    else:
        array = from_bytes(body, spec.name, spec.datatype, shape)
    return common.InferRequest(None, {spec.name: array}, {"binary_data_output": True}, {})


class RequestData(msgspec.Struct, gc=False):
    """The id and the data of a request that may be coalesced with others.

    Requests with the same `form` differ in nothing else.
    """

    form: bytes
    # The length of the first input's first axis.
    rows: int
    # Without its id and its inputs' data, which follow.
    request: InferBody
    id: str | None
    data: list[Raw]
    binary: bytes


def read_piece(body: bytes, json_length: int | None) -> RequestData | None:
    """Split a request into its form and its data, or return None if it needs `read_request`."""
    binary = b"" if json_length is None else body[json_length:]
    try:
        request = _REQUEST.decode(body[:json_length])
        rows = request.inputs[0].shape[0]
    except (msgspec.DecodeError, ValueError, RecursionError, IndexError):
        return None
    id, request.id, data = request.id, None, []
    for tensor in request.inputs:
        data.append(tensor.data)
        tensor.data = _ELIDED
    if rows < 1 or (json_length or 0) > len(body):
        return None
    return RequestData(_encode((request, len(binary))), rows, request, id, data, binary)


def join_pieces(pieces: Sequence[RequestData], limits: Limits) -> common.InferRequest:
    """Decode requests of one form as one request that has the rows of all.

    It raises for all that `read_request` would refuse, and if their data is not nested alike.
    """
    first = pieces[0]
    inputs, binary, position = [], [], 0
    for at, tensor in enumerate(first.request.inputs):
        if tensor.shape[:1] != (first.rows,):
            raise BadRequest("the inputs differ in their number of rows")
        # An axis for the requests keeps each one's elements apart from the next one's.
        joined = replace(tensor, shape=(len(pieces), *tensor.shape))
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        texts = [piece.data[at] for piece in pieces]
        if tensor.parameters is None or size is None:
            if not all(texts):
                raise BadRequest("an input has no data")
            joined.data = Raw(b"[%b]" % b",".join(texts))
        elif any(texts) or tensor.datatype in TEXTS:
            raise BadRequest("an input's binary data cannot be joined")
        else:
            start, position = position, position + size
            binary += [piece.binary[start:position] for piece in pieces]
            joined.parameters = replace(tensor.parameters, binary_data_size=size * len(pieces))
        inputs.append(joined)
    if position != len(first.binary):
        raise BadRequest("the binary data does not match its sizes")
    whole = replace(first.request, inputs=inputs)
    request = _read_tensors(whole, memoryview(b"".join(binary)), limits)
    for name, array in request.tensors.items():
        request.tensors[name] = array.reshape(len(pieces) * first.rows, *array.shape[2:])
    return request


def write_responses(
    request: common.InferRequest,
    ids: Sequence[str | None],
    model: str,
    version: int,
    outputs: Sequence[common.InferOutput],
) -> list[tuple[bytes, int | None]]:
    """Encode a reply for each id, with an equal share of the rows.

    Each body comes with its value of LENGTH_HEADER, or None if no output is binary.
    """
    all_binary = request.parameters.get("binary_data_output") is True
    entries: list[dict[str, Any]] = []
    in_json: list[tuple[dict[str, Any], Any]] = []
    in_binary: list[tuple[dict[str, Any], Array]] = []
    for output in outputs:
        array = output.array
        shape = array.shape and (len(array) // len(ids), *array.shape[1:])
        shares = array.reshape(len(ids), array.size // len(ids))
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": shape}
        entries.append(entry)
        options = request.outputs.get(output.name)
        if options.get("binary_data", all_binary) if options else all_binary:
            entry["parameters"] = dict(output.parameters)
            in_binary.append((entry["parameters"], shares))
            continue
        if output.parameters:
            entry["parameters"] = output.parameters
        if output.datatype == "BYTES":
            in_json.append((entry, [_texts(share, output.name) for share in shares]))
        else:
            in_json.append((entry, json_tensors.writable(shares)))
    parameters = common.reply_parameters(request, outputs)
    start = {"model_name": model, "model_version": str(version)}
    end = {"parameters": parameters, "outputs": entries} if parameters else {"outputs": entries}
    written: list[tuple[bytes, int | None]] = []
    for at, id in enumerate(ids):
        for entry, data in in_json:
            entry["data"] = data[at]
        blobs = []
        for sized, shares in in_binary:
            blobs.append(to_bytes(shares[at]))
            sized["binary_data_size"] = len(blobs[-1])
        head = json_tensors.encode({**start, **end} if id is None else {**start, "id": id, **end})
        written.append((b"".join([head, *blobs]), len(head)) if blobs else (head, None))
    return written


def _check_sizes(text: bytes, limits: Limits) -> None:
    """Count the strings and the shapes' axes, before decoding makes an object of each."""
    json_sizes.check_strings(text, limits)
    shapes = [tensor.shape for tensor in loose_json.decode(text, _OUTLINE).inputs]
    json_sizes.check_values(b",".join(shapes), limits)


def _read_data(
    tensor: InputTensor, count: int, limits: Limits, counted: json_sizes.Values, null_is_nan: bool
) -> Array:
    name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
    text = bytes(tensor.data)
    if not text:
        raise BadRequest("has neither data nor binary_data_size", name[:256])
    array = json_tensors.read_numbers(text, datatype, limits)
    if array is not None and array.size == count:
        _check_nesting(array.shape, tensor)
        return array.reshape(shape)
    counted.claim(text)
    try:
        values = _flatten(json_tensors.read_values(text, limits), tensor)
    except Misfit as error:
        raise BadRequest(str(error), name[:256]) from None
    if datatype in FLOATS and null_is_nan:
        values = [math.nan if value is None else value for value in values]
    elif datatype in TEXTS and not any(isinstance(value, dict) for value in values):
        datatype = "STRING"
    elif datatype in TEXTS:
        values = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values]
        datatype = "BYTES"
    return from_flat(values, name, datatype, shape)


def _flatten(value: Any, tensor: InputTensor) -> list[Any]:
    level = [value]
    lengths = []
    while level and isinstance(level[0], list):
        lengths.append(len(level[0]))
        if not all(isinstance(row, list) and len(row) == lengths[-1] for row in level):
            raise Misfit("data is nested in lists of different lengths")
        level = [element for row in level for element in row]
    if level and len(level) == math.prod(tensor.shape):
        _check_nesting(lengths, tensor)
    return level


def _check_nesting(lengths: Sequence[int], tensor: InputTensor) -> None:
    """Refuse data whose nesting contradicts its shape, as its rows would become other items."""
    if len(lengths) > 1 and lengths != tensor.shape:
        *outer, _ = [length for length in lengths if length != 1] or [1]
        if outer != [length for length in tensor.shape if length != 1][: len(outer)]:
            raise BadRequest(
                f"data is nested as {list(lengths)}, but shape is {list(tensor.shape)}",
                tensor.name[:256],
            )


def _texts(array: Array, name: str) -> list[str]:
    try:
        return [element.decode() for element in as_bytes(array)]
    except UnicodeError:
        raise BadRequest(
            "JSON cannot carry bytes that are not UTF-8; ask for this output with the parameter "
            'binary_data: true or content_type: "base64"',
            name,
        ) from None
