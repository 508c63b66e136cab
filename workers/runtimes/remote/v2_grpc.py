"""Calls a model through the Open Inference Protocol over gRPC."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc

from batchline.codecs import protobuf
from batchline.codecs.oip import common
from batchline.codecs.oip import grpc as oip_grpc
from batchline.codecs.oip.schema import SCHEMA, SERVICE
from batchline.codecs.tensors.elements import as_bytes, to_bytes
from batchline.core.config.remote_options import Address, RemoteOptions
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors, datatype_of
from batchline.core.errors import InvalidInput
from workers.runtimes.remote.access import admit, reply_limits
from workers.runtimes.remote.calls import Down, Refused, timed_out, with_retries
from workers.runtimes.remote.v2_rest import Metadata, RemoteTensor

_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    # A proxy from the environment would be an address that nobody allowed.
    ("grpc.enable_http_proxy", 0),
    # By default, a server that was away for long is not tried again for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcPredictor:
    """A remote model behind the Open Inference Protocol over gRPC."""

    def __init__(self, address: Address, options: RemoteOptions) -> None:
        self._options = options
        self._metadata = tuple(admit(str(address)).items())
        self._name, self._version = unquote(address.model), unquote(address.version)
        self._channel = _open(address.server)
        model = {"name": self._name, "version": self._version}
        found = self._call("ModelMetadata", SCHEMA.ModelMetadataRequest(**model))
        sides = [
            [RemoteTensor(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in side]
            for side in (found.inputs, found.outputs)
        ]
        self.description = Metadata(*sides).description()
        self.max_items = 0
        # Only Triton has this method.
        with suppress(Refused):
            config = self._call("ModelConfig", SCHEMA.ModelConfigRequest(**model)).config
            self.max_items = config.max_batch_size

    def predict(self, inputs: Tensors, parameters: Parameters) -> Tensors:
        request = SCHEMA.ModelInferRequest(model_name=self._name, model_version=self._version)
        for name, value in parameters.items():
            if type(value) not in _PARAMETER_FIELDS:
                raise InvalidInput(
                    "gRPC carries only text, numbers and booleans", f"parameters.{name}"
                )
            setattr(request.parameters[name], _PARAMETER_FIELDS[type(value)], value)
        datatypes = {
            name: common.wire_datatype(datatype_of(array)) for name, array in inputs.items()
        }
        # The choice holds for the whole message, since Triton refuses a mix.
        typed = self._options.contents == "typed" and oip_grpc.TYPED.keys() >= {*datatypes.values()}
        for name, array in inputs.items():
            tensor = request.inputs.add(name=name, datatype=datatypes[name], shape=array.shape)
            if typed:
                values = as_bytes(array) if array.dtype == object else array.ravel().tolist()
                getattr(tensor.contents, oip_grpc.TYPED[datatypes[name]][0]).extend(values)
            else:
                request.raw_input_contents.append(to_bytes(array))
        response = self._call("ModelInfer", request)
        # A response's outputs are laid out as a request's inputs are.
        mirrored = SCHEMA.ModelInferRequest(
            inputs=response.outputs, raw_input_contents=response.raw_output_contents
        )
        return (
            oip_grpc.UnreadInferRequest(mirrored.SerializeToString()).read(reply_limits()).tensors
        )

    def _call(self, method: str, request: Any) -> Any:
        call: Any = self._channel.unary_unary(f"/{SERVICE}/{method}")
        data = request.SerializeToString()

        def once(seconds: float) -> bytes:
            try:
                return bytes(call(data, timeout=seconds, metadata=self._metadata))
            except grpc.RpcError as error:
                code = error.code()
                if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise timed_out(self._options) from None
                if code == grpc.StatusCode.UNAVAILABLE:
                    # The details name the address.
                    raise Down("the remote server cannot be reached: UNAVAILABLE") from error
                said = (error.details() or "")[:500]
                raise Refused(f"the remote server answered {code.name}: {said}") from None

        return protobuf.parse(
            getattr(SCHEMA, f"{method}Response"), with_retries(once, self._options)
        )


def _open(server: str) -> grpc.Channel:
    parts = urlsplit(server)
    secure = parts.scheme == "https"
    port = "" if parts.port else ":443" if secure else ":80"
    # Without the prefix, a host named `unix` would be read as a scheme.
    target = f"dns:///{parts.netloc}{port}"
    largest = ("grpc.max_receive_message_length", reply_limits().max_body_bytes)
    options = [*_CHANNEL_OPTIONS, largest]
    if secure:
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(), options)
    return grpc.insecure_channel(target, options)
