"""Forwards a version's batches to another server, in the protocol that its options name."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from batchline.codecs.tensors.elements import BadElement
from batchline.core.config.remote_options import RemoteOptions, parse_address
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Misfit, Tensors
from batchline.core.errors import BadRequest, InvalidConfig, InvalidOutput, ModelError, TooLarge
from workers.generation.runtime import Rolling
from workers.runtimes.base import BuiltIn, Description
from workers.runtimes.remote.access import admit
from workers.runtimes.remote.calls import Down, TimedOut, within_run_timeout
from workers.runtimes.remote.kserve_v1 import V1Predictor
from workers.runtimes.remote.openai import OpenAIGenerator, remote_server
from workers.runtimes.remote.v2_rest import RestPredictor

# A failed batch is halved down to single items. While the server is down, those calls are not made.
_REST_SECONDS = 1
# One item may hang a server, but two in a row mean that it hangs on any.
_LONE_TIMEOUTS = 2


class Predictor(Protocol):
    """A model on another server. Each protocol has its own implementation."""

    description: Description
    # The largest batch that the server takes; 0 if it does not say.
    max_items: int

    def predict(self, inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]: ...


class RemoteRuntime(BuiltIn):
    """Sends each batch to a remote model, in parts if it is more than that server takes.

    For a second after the server was found down, batches fail without a call.
    """

    options: RemoteOptions

    def load(self, path: Path, device: str) -> None:
        if self.options.protocol == "openai":
            self.generate_with(Rolling(OpenAIGenerator(remote_server(self.options))))
            return
        try:
            with _reading():
                self._predictor = self._connect()
        except (ModelError, InvalidOutput) as error:
            raise InvalidConfig(str(error), "runtime_options.url") from error
        self._batched = self.config.batchifier is None or self.config.batchifier.name != "none"
        self._outage: tuple[float, ModelError] = (-math.inf, Down(""))
        self._lone_timeouts = 0
        signature = self.config.signature
        self._scalars = [spec.model_name for spec in signature.outputs if not spec.shape]
        if signature.parameters or signature.any_parameters:
            self.predict = self._forward  # type: ignore[method-assign,assignment]

    def describe(self) -> Description:
        return self._predictor.description

    def predict(self, inputs: Tensors) -> Mapping[str, Any]:
        return self._forward(inputs, {})

    def _connect(self) -> Predictor:
        address = parse_address(self.options.url)
        assert address
        admit(str(address))
        if self.options.protocol == "grpc-v2":
            try:
                from workers.runtimes.remote.v2_grpc import GrpcPredictor
            except ModuleNotFoundError as error:
                raise InvalidConfig(
                    "the protocol grpc-v2 needs the grpc extra on the worker: "
                    'uv pip install ".[grpc]"'
                ) from error
            return GrpcPredictor(address, self.options)
        if address.api == "v1":
            return V1Predictor(address, self.options, self.config)
        return RestPredictor(address, self.options)

    def _forward(self, inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        with within_run_timeout(self.run_timeout_ms):
            return self._in_parts(inputs, parameters)

    def _in_parts(self, inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        count = len(next(iter(inputs.values()))) if self._batched and inputs else 1
        size = self._predictor.max_items
        if not 0 < size < count:
            return self._call(inputs, parameters, count)
        outputs: dict[str, list[Any]] = {}
        for start in range(0, count, size):
            part = {name: array[start : start + size] for name, array in inputs.items()}
            stop = min(start + size, count)
            for name, rows in self._call(part, parameters, stop - start).items():
                if len(rows) != stop - start:
                    raise InvalidOutput(f"got {len(rows)} rows for {stop - start} items", name)
                outputs.setdefault(name, [None] * count)[start:stop] = rows
        return outputs

    def _call(self, inputs: Tensors, parameters: Parameters, count: int) -> Mapping[str, Any]:
        since, failure = self._outage
        if time.monotonic() - since < _REST_SECONDS:
            raise failure.with_traceback(None)
        try:
            with _reading():
                outputs = dict(self._predictor.predict(inputs, parameters))
        except (Down, TimedOut) as error:
            self._lone_timeouts += isinstance(error, TimedOut) and count == 1
            if isinstance(error, Down) or self._lone_timeouts >= _LONE_TIMEOUTS:
                self._outage = time.monotonic(), ModelError(error.message)
            raise
        self._lone_timeouts = 0
        for name in self._scalars if self._batched else ():
            # MLServer writes N scalars with the shape [N, 1].
            if isinstance(outputs.get(name), np.ndarray) and outputs[name].shape[1:] == (1,):
                outputs[name] = outputs[name][:, 0]
        return outputs


@contextmanager
def _reading() -> Iterator[None]:
    """Report a reply that cannot be read as InvalidOutput. The codecs would blame the caller."""
    try:
        yield
    except InvalidConfig:
        raise
    except (BadRequest, BadElement, TooLarge, Misfit) as error:
        raise InvalidOutput(f"the remote server's reply cannot be read: {error}") from error


RUNTIME = RemoteRuntime
