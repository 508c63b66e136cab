"""KServe's REST server, run as its own workers are, since `ModelServer` binds every address."""

import os
import socket
from typing import Any

import kserve
from kserve.constants.constants import FASTAPI_APP_IMPORT_STRING
from kserve.protocol.rest.server import RESTServer

from benchmarks.peers.model import PEER, Model, to_array, to_json


class OnnxModel(kserve.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("model")
        self._model = Model()
        self.ready, self.enable_latency_logging = True, False

    async def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> Any:
        return to_json(await self._model.run_on_loop(to_array(payload)))


def main() -> None:
    # A socket each spreads the connections evenly, which one shared socket does not.
    address = ("127.0.0.1", PEER.port)
    listeners = [socket.create_server(address, reuse_port=True) for _ in range(PEER.processes)]
    while len(listeners) > 1 and os.fork():
        listeners.pop()
    server = kserve.ModelServer(enable_grpc=False, enable_latency_logging=False)
    server.register_model(OnnxModel())
    extension = server.model_repository_extension
    rest = RESTServer(FASTAPI_APP_IMPORT_STRING, server.dataplane, extension, PEER.port)
    rest.run(listeners[-1:])


if __name__ == "__main__":
    main()
