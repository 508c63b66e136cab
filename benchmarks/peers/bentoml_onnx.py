"""A BentoML service. It reads a method's annotations, so each way to call has a method."""

from pathlib import Path
from typing import Any

import bentoml
import numpy as np
from starlette.responses import Response

from benchmarks.peers.model import PEER, Model, to_array, to_json

alone: Any = bentoml.api
batched: Any = bentoml.api(batchable=True, max_batch_size=max(2, PEER.batch * PEER.items))


@bentoml.service(
    workers=PEER.processes, metrics={"enabled": False}, logging={"access": {"enabled": False}}
)
class Onnx:
    def __init__(self) -> None:
        self._model = Model()

    @alone  # type: ignore[untyped-decorator]
    async def plain(self, x: Any) -> Any:
        return Response(to_json(await self._model.run_on_loop(np.array(x, PEER.dtype))))

    @alone  # type: ignore[untyped-decorator]
    async def raw(self, body: bytes, /) -> Any:
        return Response(to_json(await self._model.run_on_loop(to_array(body))))

    @batched  # type: ignore[untyped-decorator]
    async def plain_batched(self, x: list[Any]) -> list[Any]:
        return list((await self._model.run_on_loop(np.array(x, PEER.dtype))).tolist())

    @batched  # type: ignore[untyped-decorator]
    async def raw_batched(self, x: list[Path]) -> list[Any]:
        body = b"".join(file.read_bytes() for file in x)
        return list((await self._model.run_on_loop(to_array(body))).tolist())
