"""Calls a model through the Open Inference Protocol over HTTP."""

from typing import Any, cast

import msgspec
from msgspec import Raw

from batchline.codecs import loose_json, strict_json
from batchline.codecs.oip import common, rest
from batchline.codecs.tensors import json_tensors
from batchline.codecs.tensors.elements import to_bytes
from batchline.core.config.remote_options import Address, RemoteOptions
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import DTYPES, Array, Datatype, Misfit, Tensors, datatype_of
from batchline.core.data.tensors import cast as convert
from batchline.core.errors import InvalidInput
from workers.runtimes.base import ArtifactTensor, Description
from workers.runtimes.remote.access import reply_limits
from workers.runtimes.remote.calls import Http
from workers.runtimes.remote.json_arrays import json_value


class RemoteTensor(msgspec.Struct):
    """An input or output, as a remote server's metadata states it."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, Any] | None = None


class Metadata(msgspec.Struct):
    """The inputs and outputs of a remote model. A server may leave either out."""

    inputs: list[RemoteTensor] | None = None
    outputs: list[RemoteTensor] | None = None

    def description(self) -> Description:
        inputs, outputs = (tuple(map(_tensor, side or ())) for side in (self.inputs, self.outputs))
        return Description(inputs, outputs)


class _RemoteServer(msgspec.Struct):
    extensions: list[str] | None = None


class _TritonConfig(msgspec.Struct):
    max_batch_size: int


class _InferReply(msgspec.Struct):
    outputs: Raw


_METADATA = msgspec.json.Decoder(Metadata)
_RESPONSE = msgspec.json.Decoder(_InferReply)


class RestPredictor:
    """A remote model behind the Open Inference Protocol over HTTP.

    Unless the option `contents` decides, it sends binary tensors if the server seems to take them,
    and JSON otherwise.
    """

    def __init__(self, address: Address, options: RemoteOptions) -> None:
        self._url = str(address)
        self._http = http = Http(options)
        self.description = strict_json.decode(http.call(self._url).body, _METADATA).description()
        config = http.look(f"{self._url}/config", _TritonConfig)
        self.max_items = config.max_batch_size if config else 0
        self._raw = options.contents == "raw"
        if options.contents is None:
            server = http.look(f"{address.server}/v2", _RemoteServer)
            extensions = (server.extensions or ()) if server else ()
            self._raw = config is not None or "binary_tensor_data" in extensions

    def predict(self, inputs: Tensors, parameters: Parameters) -> Tensors:
        entries, blobs = [], []
        for name, array in inputs.items():
            datatype = common.wire_datatype(datatype_of(array))
            entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
            if self._raw:
                blobs.append(to_bytes(array))
                entry["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                entry["data"] = _data(name, array.ravel())
            entries.append(entry)
        if self._raw:
            parameters = parameters | {"binary_data_output": True}
        request = {"inputs": entries} | ({"parameters": parameters} if parameters else {})
        head = json_tensors.encode(request)
        framing = {
            "content-type": "application/octet-stream",
            rest.LENGTH_HEADER: f"{len(head)}",
        }
        reply = self._http.call(
            f"{self._url}/infer", b"".join([head, *blobs]), framing if self._raw else None
        )
        length = reply.headers.get(rest.LENGTH_HEADER, "")
        return _read(reply.body, int(length) if length.isdecimal() else len(reply.body))


def _read(body: bytes, json_length: int) -> Tensors:
    """Read a response's outputs with the reader of requests, whose inputs have the same layout."""
    outputs = loose_json.decode(body[:json_length], _RESPONSE).outputs
    # With a content type, null is read as NaN, which is how MLServer writes it.
    head = b'{"parameters":{"content_type":"np"},"inputs":%b}' % bytes(outputs)
    return rest.read_request(head + body[json_length:], len(head), reply_limits()).tensors


def _data(name: str, flat: Array) -> Any:
    try:
        return convert(flat, "STRING").tolist() if flat.dtype == object else json_value(flat)
    except Misfit:
        raise InvalidInput(
            "the remote server is called with JSON, which cannot carry bytes that are not UTF-8; "
            "use the protocol grpc-v2, or raw contents",
            name,
        ) from None


def _tensor(given: RemoteTensor) -> ArtifactTensor:
    if given.datatype == "BYTES":
        text = (given.parameters or {}).get("content_type") == "str"
        also: tuple[Datatype, ...] = ("STRING", "BYTES", "DATETIME")
        return ArtifactTensor(given.name, "STRING" if text else "BYTES", given.shape, also=also)
    datatype = cast(Datatype, given.datatype) if given.datatype in DTYPES else None
    return ArtifactTensor(given.name, datatype, given.shape)
