"""Runs in MLServer's environment. It gives each input back as `ml_NAME`."""

from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput


class Echo(MLModel):
    async def predict(self, payload):
        outputs = [
            ResponseOutput(name=f"ml_{x.name}", datatype=x.datatype, shape=x.shape, data=x.data)
            for x in payload.inputs
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)
