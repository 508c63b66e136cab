"""Run by test_clients.py, in an environment that holds kserve."""

import asyncio
import base64
import functools
import io
import os

import grpc
import httpx
import numpy as np
import pytest
from kserve import InferInput, InferRequest
from kserve.inference_client import InferenceGRPCClient, InferenceRESTClient, RESTConfig
from PIL import Image

URL = os.environ["SERVER_URL"]
KEY = {"authorization": f"Bearer {os.environ['SERVER_KEY']}"}
METADATA = list(KEY.items())
TENSORS = {
    "FP32": np.array([[0.1, -2], [3, 4]], np.float32),
    "INT64": np.array([[2**63 - 1], [-(2**63)]]),
    "BOOL": np.array([[True], [False]]),
    "BYTES": np.array([[b"one"], [b"two"]], object),
}


def synchronous(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def request(model, tensors, binary):
    inputs = []
    for datatype, array in tensors.items():
        inputs.append(InferInput(datatype.lower(), list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return InferRequest(model, inputs, request_id="r1")


def check_echo(response):
    assert (response.id, response.model_name) == ("r1", "wire-echo")
    got = {output.datatype: output.as_numpy() for output in response.outputs}
    texts = [e if isinstance(e, bytes) else e.encode() for e in got.pop("BYTES").flat]
    assert texts == [b"one", b"two"]
    assert len(got) == 3
    for datatype, array in got.items():
        np.testing.assert_array_equal(array, TENSORS[datatype], strict=True)


@synchronous
async def test_v1():
    client = InferenceRESTClient(RESTConfig(protocol="v1"))
    assert await client.is_server_live(URL)
    assert await client.is_model_ready(URL, "wire-pair", headers=KEY)
    reply = await client.infer(URL, {"instances": [1, {"x": 2, "bias": 5}]}, "wire-pair", KEY)
    assert reply == {"predictions": [{"sum": 1, "negative": -1}, {"sum": 7, "negative": -2}]}
    with pytest.raises(httpx.HTTPStatusError, match=r"items\[1\]\.x: .*400 Bad Request"):
        await client.infer(URL, {"instances": [1, "oops"]}, "wire-pair", KEY)

    Image.new("RGB", (9, 9), (0, 255, 0)).save(png := io.BytesIO(), "PNG")
    instances = [{"image": {"b64": base64.b64encode(png.getvalue()).decode()}}]
    reply = await client.infer(URL, {"instances": instances}, "wire-image", KEY)
    np.testing.assert_allclose(reply["predictions"], [[0, 1, 0]], atol=1e-5)


@pytest.mark.parametrize("binary", [False, True])
@synchronous
async def test_v2_rest(binary):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(URL)
    assert await client.is_server_ready(URL)
    assert await client.is_model_ready(URL, "wire-echo", headers=KEY)
    check_echo(await client.infer(URL, request("wire-echo", TENSORS, binary), "wire-echo", {**KEY}))
    with pytest.raises(httpx.HTTPStatusError, match=r"unknown name.*400 Bad Request"):
        await client.infer(URL, request("wire-pair", TENSORS, binary), "wire-pair", {**KEY})


@pytest.mark.parametrize("binary", [False, True])
@synchronous
async def test_v2_grpc(binary):
    async with InferenceGRPCClient(os.environ["SERVER_GRPC"]) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert await client.is_model_ready("wire-echo", headers=METADATA)
        check_echo(await client.infer(request("wire-echo", TENSORS, binary), headers=METADATA))
        with pytest.raises(grpc.RpcError) as failure:
            await client.infer(request("no-such-model", TENSORS, binary), headers=METADATA)
        assert failure.value.code() == grpc.StatusCode.NOT_FOUND
