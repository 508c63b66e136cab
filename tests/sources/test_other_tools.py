"""Triton and MLflow folders. Those that MLflow itself saves are served in tests/runtimes."""

import json

import pytest

from batchline.core.errors import BatchlineError
from batchline.core.options import to_data
from tests.sources.prepared import prepared
from tests.support import models
from tests.support.models import tensor, write_files

TRITON = """
# Exported for production
name: "linear"
platform: "onnxruntime_onnx"
max_batch_size : 16
input [ { name: "x", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ 4 ] } ]
output { name: 'y' data_type: TYPE_FP32 dims: 3 }
dynamic_batching { preferred_batch_size: [4, 8]; max_queue_delay_microseconds: 1500 }
instance_group [ { count: 1 kind: KIND_CPU } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
"""


def triton(folder, text=TRITON):
    files = {"config.pbtxt": text, "2/model.onnx": b"old", "10/model.onnx": b"new"}
    return write_files(folder / "linear", files).parent


def mlflow(folder, flavors=None, inputs=None, example=None, **signature):
    signature = {
        key: json.dumps(value) for key, value in (signature | {"inputs": inputs}).items() if value
    }
    model = {
        "flavors": {"python_function": {}} | (flavors or {"sklearn": {"pickled_model": "m.skops"}}),
        "signature": signature,
        "saved_input_example_info": {"artifact_path": "example.json"},
    }
    files = {"MLmodel": json.dumps(model), "m.skops": b"", "m.onnx": b"", "model.py": ""}
    return write_files(folder, files | ({"example.json": json.dumps(example)} if example else {}))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_triton_settings_are_carried_over(tmp_path, encoding, newline):
    folder = triton(tmp_path, TRITON.replace("\n", newline).encode(encoding))
    files, config = prepared(folder, config={"batching": {"max_items": 8}})
    assert files == {"model.onnx": b"new"}
    assert to_data(config) == {
        "runtime": "onnx",
        "runtime_options": {"threads": 1, "file": "model.onnx"},
        "signature": {"inputs": [tensor("x", shape=[4])], "outputs": [tensor("y", shape=[3])]},
        "batchifier": {"name": "stack"},
        "batching": {"max_items": 8, "max_delay_ms": 1.5},
    }


def test_triton_folder_is_served(stack, tmp_path):
    models.linear_onnx(triton(tmp_path) / "linear/10")
    reply = stack.predict(stack.register("from-triton", tmp_path), {"x": [1, 2, 3, 4]}).json()
    assert reply["results"][0]["outputs"]["y"] == models.linear([1, 2, 3, 4]).tolist()


def test_triton_without_batching_has_whole_tensors_and_may_pin_a_version(tmp_path):
    text = TRITON.replace(": 16", ": 0") + "version_policy: { specific: { versions: [2] } }"
    files, config = prepared(triton(tmp_path, text))
    assert (files["model.onnx"], config.batchifier.name) == (b"old", "none")


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("sequence_batching { } response_cache { }", "honour sequence_batching, response_cache"),
        ("dynamic_batching { priority_levels: 2 }", "dynamic_batching.priority_levels"),
        ("instance_group { count: 4 }", "instance_group.count.*workers"),
        ('backend: "tensorrt"', "backend 'tensorrt'"),
        ('parameters { key: "arena" }', "parameters.arena"),
        ('input { name: "z" dims: [4] reshape { shape: [2, 2] } }', "input.reshape"),
        ("version_policy { all {} }", "version_policy"),
        ("max_batch_size: many", "max_batch_size: expected whole numbers"),
        ("input: 3", "input: expected"),
        ('input { name: "z" data_type: TYPE_FP8 }', "FP8"),
        ("input [ {", "line 11: expected a name or }, got the end"),
        ('name: "open', "line 11: expected a value"),
        ("a {" * 5000, "20 levels"),
    ],
)
def test_triton_setting_that_cannot_be_honoured_is_named(tmp_path, addition, message):
    with pytest.raises(BatchlineError, match=message):
        prepared(triton(tmp_path, TRITON + addition))


def test_triton_repository_with_several_models_lists_them(tmp_path):
    write_files(triton(tmp_path), {"other/config.pbtxt": ""})
    with pytest.raises(BatchlineError, match="several models: linear, other"):
        prepared(tmp_path)


def test_mlflow_columns_and_example_are_carried_over(tmp_path):
    inputs = [{"name": "n", "type": "long"}, {"name": "f", "type": "double", "required": False}]
    example = {"columns": ["n", "f"], "data": [[1, 0.5], [2, float("nan")]]}
    config = to_data(prepared(mlflow(tmp_path, inputs=inputs, example=example))[1])
    assert (config["runtime"], config["runtime_options"]) == ("sklearn", {"file": "m.skops"})
    assert config["signature"]["inputs"] == [
        tensor("n", "INT64"),
        tensor("f", "FP64", default="NaN"),
    ]
    assert config["examples"] == [{"inputs": {"n": 1, "f": 0.5}}, {"inputs": {"n": 2, "f": None}}]


@pytest.mark.parametrize("example", [[[1, 2]], {"inputs": [[1, 2]]}, {"x": [[1, 2]]}])
def test_mlflow_unnamed_tensor_feeds_the_first_input(tmp_path, example):
    inputs = [{"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": [-1, 2]}}]
    config = to_data(prepared(mlflow(tmp_path, {"onnx": {"data": "m.onnx"}}, inputs, example))[1])
    assert config["signature"]["inputs"] == [tensor("x", shape=[2], tensor="#0")]
    assert config["examples"] == [{"inputs": {"x": [1, 2]}}]


@pytest.mark.parametrize(
    "flavors",
    [
        {"catboost": {}},
        {"sklearn": {"pickled_model": "../m.skops"}},
        {"onnx": {"data": "m.onnx", "code": "c"}},
    ],
)
def test_other_mlflow_flavours_run_through_mlflow(tmp_path, flavors):
    assert prepared(mlflow(tmp_path, flavors))[1].runtime == "mlflow"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": [{"name": "when", "type": "datetime"}]}, "'datetime' of 'when'"),
        ({"params": [{"name": "k", "type": "long"}]}, "signature.params"),
        ({"flavors": {"onnx": {"onnx_session_options": {"a": 1}}}}, "onnx_session_options"),
        ({"inputs": {"not": "a list"}}, "not an MLflow model"),
        ({"example": {"columns": ["a"], "data": [3]}}, "the input example: cannot be read"),
    ],
)
def test_mlflow_setting_that_cannot_be_honoured_is_named(tmp_path, settings, message):
    with pytest.raises(BatchlineError, match=message):
        prepared(mlflow(tmp_path, **settings))
