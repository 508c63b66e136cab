"""A LitServe API that builds its own replies, which spares FastAPI's slow encoder."""

from typing import Annotated, Any

import litserve
from fastapi import Body, Request, Response

from benchmarks.peers.model import PEER, Model, to_array, to_json

# LitServe gives FastAPI the annotation of `decode_request`.
Sent: Any = Annotated[bytes, Body()] if PEER.binary else Request


class OnnxApi(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self._model = Model()

    def decode_request(self, request: Sent) -> Any:
        return to_array(request)

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, x: Any) -> Any:
        return self._model.run_together(x) if PEER.batch > 1 else self._model.run(x)

    def encode_response(self, output: Any) -> Response:
        return Response(to_json(output), media_type="application/json")


if __name__ == "__main__":
    api = OnnxApi(max_batch_size=PEER.batch, batch_timeout=(PEER.wait_ms or 0) / 1000)
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=PEER.processes, fast_queue=True
    )
    server.run("127.0.0.1", PEER.port, log_level="warning", generate_client_file=False)
