"""Run by test_clients.py, in an environment that holds tritonclient."""

import io
import os
import queue

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X = np.arange(8, dtype=np.float32).reshape(2, 4)
Y = X @ (np.arange(12, dtype=np.float32).reshape(4, 3) / 4) + [1, 0, -1]
NUMBERS = {
    "bool": np.array([[True, False]]),
    **{
        name: np.array([[np.iinfo(name).min, np.iinfo(name).max]], name)
        for name in [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    },
    **{f"fp{bits}": np.array([[0.1, -np.inf, np.nan]], f"float{bits}") for bits in (16, 32, 64)},
}


def key():
    """New for each call, since the HTTP client adds that call's own headers to it."""
    return {"authorization": f"Bearer {os.environ['SERVER_KEY']}"}


class Caller:
    def __init__(self, protocol):
        self.is_grpc = protocol == "grpc"
        self.module = getattr(tritonclient, protocol)
        address = os.environ["SERVER_GRPC" if self.is_grpc else "SERVER_URL"]
        self.client = self.module.InferenceServerClient(address.removeprefix("http://"))

    def inputs(self, tensors, **options):
        inputs = []
        for name, array in tensors.items():
            datatype = "BF16" if name == "bf16" else np_to_triton_dtype(array.dtype)
            inputs.append(self.module.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def infer(self, model, tensors, **options):
        return self.client.infer(model, self.inputs(tensors), **{"headers": key(), **options})

    def get(self, method, *arguments):
        options = {"as_json": True} if self.is_grpc else {}
        return getattr(self.client, method)(*arguments, headers=key(), **options)


@pytest.fixture(params=["http", "grpc"])
def caller(request):
    caller = Caller(request.param)
    with caller.client:
        yield caller


def test_health(caller):
    assert caller.client.is_server_live()
    assert caller.client.is_server_ready()
    assert caller.client.is_model_ready("wire-linear", "1", headers=key())
    assert not caller.client.is_model_ready("wire-linear", "7", headers=key())
    assert not caller.client.is_model_ready("no-such-model", headers=key())


def test_metadata_config_index_and_statistics(caller):
    assert "statistics" in caller.get("get_server_metadata")["extensions"]
    metadata = caller.get("get_model_metadata", "wire-linear")
    assert metadata["versions"] == ["1"]
    assert [int(n) for n in metadata["inputs"][0]["shape"]] == [-1, 4]
    config = caller.get("get_model_config", "wire-linear")
    config = config.get("config", config)
    assert config["max_batch_size"] > 0
    assert config["input"][0]["data_type"] == "TYPE_FP32"
    assert [int(n) for n in config["output"][0]["dims"]] == [3]
    index = caller.get("get_model_repository_index")
    index = index["models"] if caller.is_grpc else index
    assert ("wire-linear", "1", "READY") in [(m["name"], m["version"], m["state"]) for m in index]
    (statistics,) = caller.get("get_inference_statistics", "wire-linear")["model_stats"]
    assert (statistics["name"], statistics["version"]) == ("wire-linear", "1")


def test_infer(caller):
    result = caller.infer("wire-linear", {"x": X}, request_id="r1", model_version="1", priority=2)
    np.testing.assert_array_equal(result.as_numpy("y"), Y)
    reply = result.get_response(as_json=True) if caller.is_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "wire-linear", "1")


def test_every_datatype_in_binary(caller):
    tensors = NUMBERS | {"bf16": np.array([[1.5, -3e38]], ml_dtypes.bfloat16)}
    texts = {"string": ["naïve 😀".encode(), b""], "bytes": [b"\xff\x00", b"a\x00"]}
    result = caller.infer(
        "wire-echo", tensors | {n: np.array([t], object) for n, t in texts.items()}
    )
    for name, array in tensors.items():
        assert result.as_numpy(name).dtype == array.dtype
        assert result.as_numpy(name).tobytes() == array.tobytes()
    for name, values in texts.items():
        assert result.as_numpy(name).tolist() == [values]


def test_json_both_ways():
    caller = Caller("http")
    tensors = NUMBERS | {"string": np.array([["naïve"]], object)}
    outputs = [tritonclient.http.InferRequestedOutput(name, binary_data=False) for name in tensors]
    inputs = caller.inputs(tensors, binary_data=False)
    result = caller.client.infer("wire-echo", inputs, outputs=outputs, headers=key())
    for name, array in tensors.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(caller, coding):
    sides = [""] if caller.is_grpc else ["request_", "response_"]
    options = {f"{side}compression_algorithm": coding for side in sides}
    array = np.arange(2**21, dtype=np.float32)[np.newaxis]
    result = caller.infer("wire-echo", {"fp32": array}, **options)
    np.testing.assert_array_equal(result.as_numpy("fp32"), array)


def test_classification(caller):
    outputs = [caller.module.InferRequestedOutput("y", class_count=2)]
    classes = caller.infer("wire-linear", {"x": X}, outputs=outputs).as_numpy("y")
    assert classes.tolist() == [[b"12.500000:2", b"12.000000:1"], [b"38.500000:2", b"34.000000:1"]]


def test_parameters_and_a_choice_of_outputs(caller):
    outputs = [caller.module.InferRequestedOutput("sum")]
    x = np.array([[1], [2]], np.float32)
    result = caller.infer("wire-pair", {"x": x}, outputs=outputs, parameters={"scale": 10})
    assert result.as_numpy("sum").tolist() == [10, 20]
    assert result.as_numpy("negative") is None


def test_encoded_image(caller):
    Image.new("RGB", (9, 9), (255, 0, 255)).save(png := io.BytesIO(), "PNG")
    result = caller.infer("wire-image", {"image": np.array([png.getvalue()], object)})
    np.testing.assert_allclose(result.as_numpy("y"), [[1, 0, 1]], atol=1e-5)


def test_errors_reach_the_caller(caller):
    with pytest.raises(InferenceServerException, match=r"items\[1\]\.x: 101.0 is above"):
        caller.infer("wire-pair", {"x": np.array([1, 101], np.float32)})
    with pytest.raises(InferenceServerException, match="no model named"):
        caller.infer("no-such-model", {"x": X})
    with pytest.raises(InferenceServerException, match="Bearer"):
        caller.infer("wire-linear", {"x": X}, headers=None)


def test_a_stream_outlives_a_failed_request():
    caller = Caller("grpc")
    replies = queue.Queue()
    caller.client.start_stream(lambda result, error: replies.put(result or error), headers=key())
    for value in (1, 13, 2):
        inputs = caller.inputs({"x": np.array([value], np.float32)})
        caller.client.async_stream_infer("wire-pair", inputs, request_id=str(value))
    first, failed, last = (replies.get(timeout=60) for _ in range(3))
    caller.client.stop_stream()
    assert "unlucky" in str(failed)
    assert [r.get_response().id for r in (first, last)] == ["1", "2"]
    assert [r.as_numpy("negative").tolist() for r in (first, last)] == [[-1], [-2]]
    assert last.get_response().parameters["triton_final_response"].bool_param


def test_our_schema_lives_beside_the_clients_and_agrees_with_it():
    from batchline.codecs.oip.schema import SCHEMA, SERVICE

    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (other.number, other.type), field.full_name
            assert field.is_repeated == other.is_repeated, field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)
            if field.enum_type:
                values = [[(v.name, v.number) for v in f.enum_type.values] for f in (field, other)]
                assert values[0] == values[1]

    service = tritonclient.grpc.service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    for method in SCHEMA.pool.FindServiceByName(SERVICE).methods:
        compare(method.input_type, service.methods_by_name[method.name].input_type)
        compare(method.output_type, service.methods_by_name[method.name].output_type)
