"""A model for Triton's Python back end."""

from typing import Any

import triton_python_backend_utils as triton

from benchmarks.peers.model import Model


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = Model()

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        outputs = self._model.run_together(inputs)
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in outputs]
