"""Calls a model through KServe's v1 protocol, which is TensorFlow Serving's REST API."""

import json
from typing import Any

import msgspec
from msgspec import Raw

from batchline.codecs import loose_json
from batchline.codecs.kserve_v1 import DEFAULT_SIGNATURE
from batchline.codecs.tensors import json_tensors
from batchline.core.config.remote_options import Address, RemoteOptions
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Datatype, Tensors
from batchline.core.errors import BadRequest
from workers.runtimes.base import ArtifactTensor, Description
from workers.runtimes.remote.access import reply_limits
from workers.runtimes.remote.calls import Http
from workers.runtimes.remote.json_arrays import json_value

_DATATYPES: dict[str, Datatype] = {
    "DT_BOOL": "BOOL", "DT_STRING": "STRING",
    "DT_HALF": "FP16", "DT_BFLOAT16": "BF16", "DT_FLOAT": "FP32", "DT_DOUBLE": "FP64",
    "DT_INT8": "INT8", "DT_INT16": "INT16", "DT_INT32": "INT32", "DT_INT64": "INT64",
    "DT_UINT8": "UINT8", "DT_UINT16": "UINT16", "DT_UINT32": "UINT32", "DT_UINT64": "UINT64",
}  # fmt: skip


class _V1Reply(msgspec.Struct):
    predictions: Raw = Raw()
    outputs: Raw = Raw()


_RESPONSE = msgspec.json.Decoder(_V1Reply)


class V1Predictor:
    """A remote model behind KServe's v1 protocol.

    Its JSON has no datatypes, so they come from TensorFlow Serving's metadata or from the config.
    """

    max_items = 0

    def __init__(self, address: Address, options: RemoteOptions, config: VersionConfig) -> None:
        self._url = str(address)
        self._http = Http(options)
        self._http.call(self._url)
        self.description = _describe(self._http.look(f"{self._url}/metadata", dict))
        self._rows = config.batchifier is None or config.batchifier.name != "none"
        self._one_input = len(self.description.inputs or config.signature.inputs) <= 1
        self._outputs: dict[str, str | None] = {
            t.name: t.datatype for t in self.description.outputs
        }
        self._outputs |= {spec.model_name: spec.datatype for spec in config.signature.outputs}

    def predict(self, inputs: Tensors, parameters: Parameters) -> dict[str, Any]:
        value: Any
        if self._one_input and len(inputs) == 1:
            value = json_value(*inputs.values())
        elif self._rows:
            count = len(next(iter(inputs.values())))
            value = [{n: json_value(a[i, ...]) for n, a in inputs.items()} for i in range(count)]
        else:
            value = {name: json_value(array) for name, array in inputs.items()}
        request = {"instances" if self._rows else "inputs": value}
        request |= {"parameters": parameters} if parameters else {}
        reply = self._http.call(f"{self._url}:predict", json_tensors.encode(request))
        response = loose_json.decode(reply.body, _RESPONSE)
        if not (text := bytes(response.predictions or response.outputs)):
            raise BadRequest('expected "predictions" or "outputs"')
        return self._read(text)

    def _read(self, text: bytes) -> dict[str, Any]:
        name, datatype = next(iter(self._outputs.items()), ("predictions", None))
        if (
            datatype
            and (array := json_tensors.read_numbers(text, datatype, reply_limits())) is not None
        ):
            return {name: array}
        # Only a known datatype can be checked digit by digit. Without one, this is a trial.
        value = json_tensors.read_values(text, reply_limits()) if datatype else json.loads(text)
        if _is_named(value):
            return dict(value)
        if isinstance(value, list) and value and all(map(_is_named, value)):
            names = dict.fromkeys(name for row in value for name in row)
            return {name: [row.get(name) for row in value] for name in names}
        return {name: value}


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _describe(metadata: Any) -> Description:
    try:
        signature = metadata["metadata"]["signature_def"]["signature_def"][DEFAULT_SIGNATURE]
        sides = (signature["inputs"], signature["outputs"])
        inputs, outputs = (tuple(_tensor(*pair) for pair in side.items()) for side in sides)
        return Description(inputs, outputs)
    except (KeyError, TypeError, ValueError, AttributeError):
        # KServe has no metadata.
        return Description()


def _tensor(name: str, info: Any) -> ArtifactTensor:
    stated = info["tensor_shape"]
    shape = tuple(int(axis.get("size", 0)) for axis in stated.get("dim", ()))
    datatype = _DATATYPES.get(info["dtype"])
    if datatype == "STRING" and name.endswith("_bytes"):
        datatype = "BYTES"
    texts: tuple[Datatype, ...] = ("STRING", "BYTES", "DATETIME")
    also = texts if info["dtype"] == "DT_STRING" else ()
    return ArtifactTensor(name, datatype, None if stated.get("unknown_rank") else shape, also=also)
