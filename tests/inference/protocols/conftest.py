"""A web process that also serves gRPC, beside the shared stack's, and the models that it serves."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from onnx import helper

from batchline.core.data.tensors import DTYPES
from tests.inference.protocols import retrieval_models
from tests.support import models
from tests.support.models import tensor
from tests.support.processes import free_ports

# 13 raises, and 99 waits for as long as the file `hold` exists.
_PAIR = """
if (x == 13).any():
    raise ValueError("unlucky")
while (x == 99).any() and os.path.exists({hold!r}):
    open({hold!r} + ".reached", "w").close()
    time.sleep(0.01)
return {{"sum": (x + inputs["bias:0"]) * parameters["scale"], "negative": -x}}
"""


def _sources(folder, hold):
    def python(name, predict, inputs, outputs, parameters=(), **more):
        signature = {"inputs": inputs, "outputs": outputs, "parameters": list(parameters)}
        source = models.python_model(folder / name, predict, parameters=bool(parameters))
        return source, {"signature": signature, **more}

    everything = [tensor(name.lower(), name, [-1], optional=True) for name in DTYPES]
    mean = models.onnx_graph(
        [helper.make_node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)],
        [models.edge("x", shape=["batch", 3, 4, 4])],
        [models.edge("y", shape=["batch", 3])],
        {"axes": [2, 3]},
    )
    return {
        "wire-linear": (models.linear_onnx(folder / "linear"), None),
        "wire-echo": python("echo", "return dict(inputs)", everything, everything),
        "wire-pair": python(
            "pair",
            _PAIR.format(hold=str(hold)),
            [tensor("x", max=100), tensor("bias", default=0, tensor="bias:0")],
            [tensor("sum"), tensor("negative")],
            [{"name": "scale", "type": "integer", "default": 1}],
        ),
        "wire-whole": python(
            "whole",
            'return {"y": x.T, "total": x.sum(axis=0)}',
            [tensor("x", shape=[-1, 2])],
            [tensor("y", shape=[2, -1]), tensor("total", shape=[2])],
            batchifier="none",
        ),
        "wire-image": (
            models.save_onnx(folder / "image", mean),
            {"translator": {"name": "image", "options": {"mean": [0], "std": [1]}}},
        ),
    }


@pytest.fixture(scope="session")
def served(stack, tmp_path_factory):
    """`http` sends the key; `grpc` is a host and port; wire-pair waits on the file `hold`."""
    folder = tmp_path_factory.mktemp("protocols")
    port, grpc_port = free_ports(2)
    web = stack.start("serve", "--port", port, "--grpc-port", grpc_port)
    hold = folder / "hold"
    sources = _sources(folder, hold)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: stack.register(name, *sources[name], True), sources))
    url = f"http://127.0.0.1:{port}"
    web.wait_until(lambda: stack.status_of("/healthz", url) == 200, "it answers")
    headers = {"Authorization": f"Bearer {stack.key}"}
    with httpx.Client(base_url=url, headers=headers, timeout=90, trust_env=False) as http:
        grpc = f"127.0.0.1:{grpc_port}"
        yield SimpleNamespace(url=url, grpc=grpc, http=http, key=stack.key, hold=hold)
    web.terminate()


@pytest.fixture(scope="session")
def retrieval(stack, tmp_path_factory):
    """The stack, with `ranker`, also named `acme/Rank-v1`, and `embedder`, also `acme/embed:1`.

    `ranker` gives raw logits and refuses long texts. `embedder` cuts them.
    """
    folder, config = tmp_path_factory.mktemp("retrieval"), retrieval_models.config
    for name, other, make, chosen in (
        ("ranker", "acme/Rank-v1", "reranker", config("reranking", activation="none")),
        (
            "embedder",
            "acme/embed:1",
            "embedder",
            config("text-embedding", pooling="mean", truncation="end"),
        ),
    ):
        stack.register(name, getattr(retrieval_models, make)(folder / name), chosen)
        names = {"add_other_names": [other]}
        path = f"/api/v1/models/{name}"
        stack.http.patch(path, json=names, headers=stack.manage_headers).raise_for_status()
    return stack


@pytest.fixture(scope="session")
def signing_token(stack, served):
    """A signing key for wire-pair alone."""
    created = stack.cli("key", "create", "wire-signing", "--signing", "--model", "wire-pair")
    return created.stdout.strip()
