"""The model as every peer runs it, with the session options that batchline uses."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

# See `benchmarks.tunings.variables`.
PEER = SimpleNamespace(**json.loads(os.environ["PEER"]))


class Model:
    def __init__(self) -> None:
        # Only the processes that run the model pay for the import.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = PEER.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(PEER.path, options, ["CPUExecutionProvider"])
        self._thread = ThreadPoolExecutor(1)

    def run(self, x: Any) -> Any:
        return self._session.run(["y"], {"x": x})[0]

    def run_together(self, requests: list[Any]) -> list[Any]:
        """One call of the model, and the `y` of each request."""
        y = self.run(requests[0] if len(requests) == 1 else np.concatenate(requests))
        return list(y.reshape(len(requests), PEER.items, -1))

    async def run_on_loop(self, x: Any) -> Any:
        """A heavy model runs in a thread, so that requests are read meanwhile."""
        if PEER.heavy:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self.run, x)
        return self.run(x)


def to_array(body: Any) -> Any:
    """`x` from its raw bytes, or from a parsed `{"x": ...}`."""
    if isinstance(body, bytes):
        return np.frombuffer(body, PEER.dtype).reshape(-1, *PEER.shape)
    return np.array(body["x"], PEER.dtype)


def to_json(y: Any) -> bytes:
    # Triton's environment has no orjson, and writes its replies itself.
    import orjson

    return orjson.dumps(y, option=orjson.OPT_SERIALIZE_NUMPY)
