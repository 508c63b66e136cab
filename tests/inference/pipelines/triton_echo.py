"""Runs in Triton's environment: a model that gives each input back as `out_NAME`."""

import json
import sys

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

http_port, grpc_port, datatypes = map(json.loads, sys.argv[1:])


@batch
def echo(**inputs):
    return {f"out_{name}": array for name, array in inputs.items()}


def tensors(prefix):
    return [
        Tensor(name=prefix + name, dtype=bytes if kind == "object" else np.dtype(kind), shape=(-1,))
        for name, kind in datatypes.items()
    ]


config = TritonConfig(
    http_address="127.0.0.1",
    http_port=http_port,
    grpc_address="127.0.0.1",
    grpc_port=grpc_port,
    allow_metrics=False,
)
with Triton(config=config) as triton:
    triton.bind("echo", echo, tensors(""), tensors("out_"), config=ModelConfig(max_batch_size=4))
    triton.serve()
