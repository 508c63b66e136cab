"""Triton and MLflow folders. Those that MLflow itself saves are served in tests/workers."""

import json

import numpy as np
import pytest
from onnx.helper import make_node

from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from batchline.core.errors import BatchlineError
from registry.sources import prepare
from tests.registry.sources.prepared import prepared
from tests.support import models
from tests.support.executors import executor_for, run
from tests.support.inspected import loaded
from tests.support.models import edge, tensor, write_files
from tests.translators.test_served import png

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


def mlflow(folder, flavors=None, inputs=None, example=None, metadata=None, **signature):
    signature = {
        key: json.dumps(value) for key, value in (signature | {"inputs": inputs}).items() if value
    }
    model = {
        "flavors": {"python_function": {}} | (flavors or {"sklearn": {"pickled_model": "m.skops"}}),
        "signature": signature,
        "metadata": metadata,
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


def test_triton_settings_that_change_no_answer_are_left(tmp_path):
    harmless = """
        instance_group [{ count: 2 kind: KIND_GPU gpus: [0, 1] }]
        model_warmup { name: "zeros" batch_size: 1 } response_cache { enable: true }
        optimization { graph { level: 1 } cuda { graphs: true } }
        model_transaction_policy { decoupled: false }
        parameters { key: "execution_mode" value: { string_value: "0" } }
    """
    assert prepared(triton(tmp_path / "a", TRITON + harmless)) == prepared(triton(tmp_path / "b"))


def pooling_folder(folder, batched):
    """An image model with the two ways of reshaping that Triton's quickstart has used."""
    nodes = [make_node("GlobalAveragePool", ["data"], ["scores"])]
    batch, one = ("batch", "") if batched else (1, "1,")
    ends = [edge("data", shape=[batch, 3, 2, 2])], [edge("scores", shape=[batch, 3, 1, 1])]
    models.save_onnx(folder / "1", models.onnx_graph(nodes, *ends))
    settings = f"""
        platform: "onnxruntime_onnx" max_batch_size: {8 * batched}
        input {{ name: "data" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 2, 2]
                 reshape {{ shape: [{one} 3, 2, 2] }} }}
        output {{ name: "scores" data_type: TYPE_FP32 dims: [3]
                  reshape {{ shape: [{one} 3, 1, 1] }} label_filename: "colours.txt" }}
    """
    return write_files(
        folder, {"config.pbtxt": settings, "colours.txt": "RED\r\nGREEN\r\nBLUE\r\n"}
    )


@pytest.mark.parametrize("batched", [False, True])
def test_triton_clients_keep_their_shapes_and_get_labels(stack, tmp_path, batched):
    name, rows = f"pooling-{batched}".lower(), [1] * batched
    stack.register(name, pooling_folder(tmp_path, batched))
    data = {"name": "data", "datatype": "FP32", "shape": [*rows, 3, 2, 2], "data": [*range(12)]}

    def output(**asked):
        reply = stack.http.post(f"/v2/models/{name}/infer", json={"inputs": [data], **asked})
        return [reply.json()["outputs"][0][key] for key in ("shape", "data")]

    assert output() == [[*rows, 3], [1.5, 5.5, 9.5]]
    best = output(outputs=[{"name": "scores", "parameters": {"classification": 2}}])
    assert best == [[*rows, 2], ["9.500000:2:BLUE", "5.500000:1:GREEN"]]


def test_translator_gets_a_triton_folders_shapes_and_labels(tmp_path):
    options = {"mean": [0], "std": [1], "activation": "softmax"}
    given = parse_config({"translator": {"name": "image-classification", "options": options}})
    with prepare([pooling_folder(tmp_path, batched=False)], given) as source:
        (row,) = loaded(source.folder, to_data(source.config)).run({"image": png("lime")})
    assert row["labels"][0] == "GREEN"


def test_reshaped_axes_of_any_length_pair_up_in_order():
    flat = tensor("x", shape=[-1, 4], reshape=[2, -1, 2])
    executor = executor_for(lambda inputs: {"y": inputs["x"]}, [flat], [flat | {"name": "y"}])
    x = np.arange(12).reshape(3, 4).tolist()
    assert run(executor, {"x": x}, {"x": x}) == [{"y": x}] * 2
    assert executor.runtime.calls == [{"x": (2, 2, 3, 2)}]


def test_triton_without_batching_has_whole_tensors_and_may_pin_a_version(tmp_path):
    text = TRITON.replace(": 16", ": 0") + "version_policy: { specific: { versions: [2] } }"
    files, config = prepared(triton(tmp_path, text))
    assert (files["model.onnx"], config.batchifier.name) == (b"old", "none")


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("sequence_batching { } batch_input { }", "honour sequence_batching, batch_input"),
        ("dynamic_batching { made_up: 2 }", "dynamic_batching.made_up"),
        ("optimization { execution_accelerators { } }", "optimization.execution_accelerators"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled"),
        ('output { name: "z" label_filename: "../x" }', "label_filename: the folder has no '../x'"),
        ('backend: "tensorrt"', "backend 'tensorrt'"),
        ('parameters { key: "arena" }', "parameters.arena"),
        (
            'input { name: "z" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 3] } }',
            r"\[4\] cannot be reshaped to \[2, 3\]",
        ),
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
        tensor("f", "FP64", nullable=True),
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
        ({"inputs": [{"name": "tags", "type": "map"}]}, "'map' of 'tags'"),
        ({"params": [{"name": "k", "type": "long"}]}, "signature.params"),
        ({"flavors": {"onnx": {"data": "m.onnx", "onnx_session_options": {"a": 1}}}}, "_options"),
        ({"flavors": {"sklearn": {"pickled_model": "m.skops", "new": 1}}}, "sklearn.new"),
        ({"inputs": {"not": "a list"}}, "not an MLflow model"),
        ({"example": {"columns": ["a"], "data": [3]}}, "the input example: cannot be read"),
    ],
)
def test_mlflow_setting_that_cannot_be_honoured_is_named(tmp_path, settings, message):
    with pytest.raises(BatchlineError, match=message):
        prepared(mlflow(tmp_path, **settings))


def text_model(folder, flavor=(), function=(), files=(), metadata=None):
    flavors = {"transformers": {"task": "text-generation", **dict(flavor)}}
    mlflow(folder, flavors | {"python_function": dict(function)}, metadata=metadata)
    names = ("model/config.json", "model/model.safetensors", "components/tokenizer/tokenizer.json")
    return write_files(folder, dict.fromkeys((*names, *files), "{}"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"metadata": {"prompt_template": "Q: {prompt}"}}, "prompt_template"),
        ({"files": ["components/inference_config.txt"]}, "components/inference_config.txt"),
        ({"flavor": {"task": "summarization"}}, "the task summarization"),
        ({"function": {"config": {"device": 0, "num_beams": 4}}}, "model_config.num_beams"),
        ({"files": ["peft/adapter_model.safetensors"]}, "peft/"),
    ],
)
def test_mlflow_text_model_is_never_served_without_what_was_added(tmp_path, settings, named):
    with pytest.raises(BatchlineError, match=f"cannot honour {named}; set runtime: mlflow"):
        prepared(text_model(tmp_path, **settings))
    assert prepared(tmp_path, config={"runtime": "mlflow"})[1].runtime == "mlflow"


def test_mlflow_text_model_with_nothing_added_brings_its_files(tmp_path):
    text_model(tmp_path, function={"config": {"batch_size": 4}}, metadata={"team": "search"})
    files, _ = prepared(tmp_path)
    assert files.keys() == {"config.json", "model.safetensors", "tokenizer.json"}
