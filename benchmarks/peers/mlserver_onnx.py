"""An MLServer runtime. Its HTTP route takes no binary tensor, so those get a custom endpoint."""

from typing import Any

from fastapi import Request, Response
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.context import model_context
from mlserver.handlers import custom_handler
from mlserver.types import InferenceRequest, InferenceResponse, RequestInput

from benchmarks.peers.model import PEER, Model, to_array, to_json


class OnnxModel(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._model = Model()
        return True

    async def predict(self, payload: Any) -> Any:
        [tensor] = payload.inputs
        x = to_array(b"".join(tensor.data)) if PEER.binary else NumpyCodec.decode_input(tensor)
        output = NumpyCodec.encode_output("y", await self._model.run_on_loop(x))
        return InferenceResponse(model_name=self.name, outputs=[output])

    @custom_handler(rest_path="/raw")  # type: ignore[untyped-decorator]
    async def raw(self, request: Request) -> Response:
        body = await request.body()
        if PEER.batch == 1:
            return Response(to_json(await self._model.run_on_loop(to_array(body))))
        # MLServer puts its batcher in the place of `predict`.
        tensor = RequestInput(name="x", datatype="BYTES", shape=[1], data=[body])
        with model_context(self.settings):
            reply = await self.predict(InferenceRequest(inputs=[tensor]))
        return Response(to_json(NumpyCodec.decode_output(reply.outputs[0])))
