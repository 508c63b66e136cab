"""A mosec server of one stage, with orjson in place of its default JSON."""

from typing import Any

import mosec
import orjson

from benchmarks.peers.model import PEER, Model, to_array, to_json


class OnnxWorker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._model = Model()

    def deserialize(self, data: bytes) -> Any:
        return to_array(bytes(data) if PEER.binary else orjson.loads(data))

    def forward(self, data: Any) -> Any:
        return self._model.run_together(data) if PEER.batch > 1 else self._model.run(data)

    def serialize(self, data: Any) -> bytes:
        return to_json(data)


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        OnnxWorker, PEER.processes, max_batch_size=PEER.batch, max_wait_time=PEER.wait_ms or 0
    )
    server.run()
