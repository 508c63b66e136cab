import pickle
from pkgutil import resolve_name

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from batchline.core.data.tensors import DTYPES
from batchline.core.errors import BatchlineError
from tests.support import models
from tests.support.inspected import inspected, loaded
from tests.support.models import edge, onnx_graph, save_onnx, tensor

X = [1, 2, 3, 4]


def test_signature_is_read_and_the_config_completed(tmp_path):
    version = inspected(models.linear_onnx(tmp_path), trusted=False)
    config, inspection = version.config, version.inspection
    assert (config.runtime, config.translator.name, config.batchifier.name) == (
        "onnx",
        "raw",
        "stack",
    )
    assert [str(spec) for spec in config.signature.outputs] == ["FP32 of shape [3]"]
    assert inspection.caller_signature == config.signature
    assert (inspection.runs_alone, inspection.notes) == ("", ())
    assert inspection.memory_bytes > 0
    np.testing.assert_allclose(version.run({"x": X})[0]["y"], models.linear(X))


def test_a_version_is_charged_for_its_weights_and_not_for_its_frameworks_code(tmp_path):
    def charged(width):
        weights = {"w": np.ones((width, width), np.float32)}
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        x, y = (edge(name, shape=("batch", width)) for name in "xy")
        folder = tmp_path / str(width)
        folder.mkdir()
        return inspected(save_onnx(folder, onnx_graph(nodes, [x], [y], weights))).inspection

    assert charged(4).memory_bytes < 6 * 2**20
    assert charged(2048).memory_bytes > 16 * 2**20


def test_fixed_batch_of_one_runs_alone(tmp_path):
    version = loaded(models.linear_onnx(tmp_path, batch=1))
    assert "fixed at 1" in version.inspection.runs_alone
    assert len([row["y"] for row in version.run({"x": X}, {"x": X})]) == 2


def test_without_a_batch_axis_tensors_are_whole(tmp_path):
    version = loaded(models.linear_onnx(tmp_path, batch=2))
    assert version.config.batchifier.name == "none"
    np.testing.assert_allclose(version.run({"x": [X, X]})[0]["y"], models.linear([X, X]))
    with pytest.raises(BatchlineError, match=r"stack needs a batch axis.*\[2, 4\]"):
        loaded(tmp_path, {"batchifier": "stack"})


def test_every_datatype_passes_exactly(tmp_path):
    values = {"BOOL": True, "STRING": "zürich", "UINT64": 2**64 - 1, "BF16": 2.0**100}
    datatypes = [name for name in DTYPES if name not in ("BYTES", "DATETIME")]
    row = {name.lower(): [values.get(name, 7)] for name in datatypes}
    version = loaded(models.echo_onnx(tmp_path, datatypes, [-1]))
    (outputs,) = version.run(row)
    for name in datatypes:
        array = outputs[f"{name.lower()}_out"]
        assert (array.dtype, array.tolist()) == (DTYPES[name], row[name.lower()])


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ({"inputs": [tensor("x", "INT64", [4])]}, r"INT64 of shape \[4\].*FP32 of shape \[4\]"),
        ({"inputs": [tensor("x", shape=[5])]}, r"shape \[5\].*shape \[4\]"),
        ({"inputs": [tensor("x", shape=[-1])]}, r"shape \[-1\].*shape \[4\]"),
        ({"inputs": [tensor("x", shape=[-1, 4])]}, "without the batch axis"),
        ({"inputs": [tensor("z", shape=[4])]}, "'z', but the model's inputs are x"),
        ({"inputs": [tensor("x", shape=[4], optional=True)]}, "needs the input 'x'"),
        ({"outputs": [tensor("y", shape=[2])]}, r"outputs\[0\].*\[2\].*\[3\]"),
    ],
)
def test_signature_that_disagrees_is_refused(tmp_path, signature, message):
    with pytest.raises(BatchlineError, match=message):
        loaded(models.linear_onnx(tmp_path), {"signature": signature})


@pytest.mark.parametrize("inside", ["x", "#0"])
def test_declared_inputs_are_renamed_and_outputs_read(tmp_path, inside):
    signature = {"inputs": [tensor("sizes", shape=[4], min=5, max=9, tensor=inside)]}
    version = loaded(models.linear_onnx(tmp_path), {"signature": signature})
    assert version.inspection.notes == ()
    np.testing.assert_allclose(version.run({"sizes": [5] * 4})[0]["y"], models.linear([5] * 4))


def test_unknown_rank_comes_from_an_example(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    save_onnx(tmp_path, onnx_graph(nodes, [edge("x", shape=None)], [edge("y", shape=None)]))
    with pytest.raises(BatchlineError, match=r"does not describe 'x'.*example"):
        loaded(tmp_path)
    version = loaded(tmp_path, {"examples": [{"inputs": {"x": [1]}}, {"inputs": {"x": [1, 2]}}]})
    assert [str(spec) for spec in version.config.signature.outputs] == ["FP32 of shape [-1]"]
    assert version.run({"x": [1, 2, 3]})[0]["y"].tolist() == [-1, -2, -3]


def test_initializers_listed_as_inputs_are_not_asked_for(tmp_path):
    model = onnx.load(models.linear_onnx(tmp_path))
    model.graph.input.extend([edge("w", shape=[4, 3]), edge("b", shape=[3])])
    version = loaded(save_onnx(tmp_path, model))
    assert [spec.name for spec in version.config.signature.inputs] == ["x"]
    assert version.config.batchifier.name == "stack"


@pytest.mark.parametrize("classes", [["b", "c", "a"], [30, 10, 20]])
def test_zipmap_becomes_a_tensor_in_the_order_of_the_classes(tmp_path, classes):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x = np.random.default_rng(0).random((30, 4), np.float32)
    model = LogisticRegression().fit(x, classes * 10)
    version = loaded(save_onnx(tmp_path, to_onnx(model, x[:1])))
    rows = version.run(*({"X": row} for row in x))
    assert [row["output_label"].item() for row in rows] == model.predict(x).tolist()
    got = [row["output_probability"] for row in rows]
    np.testing.assert_allclose(got, model.predict_proba(x), atol=1e-5)
    assert [spec.classes for spec in version.version.signature.outputs] == [(*sorted(classes),)] * 2


@pytest.mark.parametrize("kind", ["tree.DecisionTreeClassifier", "naive_bayes.GaussianNB"])
def test_classes_are_read_without_a_zipmap(tmp_path, kind):
    from skl2onnx import to_onnx

    x = np.random.default_rng(0).random((30, 4), np.float32)
    model = resolve_name(f"sklearn.{kind}")().fit(x, ["ok", "fraud"] * 15)
    version = loaded(save_onnx(tmp_path, to_onnx(model, x[:1], options={"zipmap": False})))
    assert version.config.signature.outputs[0].classes == ("fraud", "ok")


@pytest.mark.parametrize("training", [False, True])
def test_dropout_in_training_mode_is_refused(tmp_path, training):
    nodes = [helper.make_node("Dropout", ["x", "rate", "training"], ["y"])]
    settings = {"rate": np.float32(0.5), "training": np.bool_(training)}
    file = save_onnx(tmp_path, onnx_graph(nodes, [edge("x")], [edge("y")], settings))
    if training:
        with pytest.raises(BatchlineError, match="export it in evaluation mode"):
            loaded(file)
    else:
        assert loaded(file).run({"x": 3}) == [{"y": 3}]


def test_batch_normalisation_in_training_mode_is_refused(tmp_path):
    learnt = {"scale": 1, "bias": 0, "mean": 1, "variance": 4}
    weights = {name: np.float32([value]) for name, value in learnt.items()}
    ends = [edge("x", shape=["n", 1])], [edge("y", shape=["n", 1])]

    def save(outputs, **mode):
        node = helper.make_node("BatchNormalization", ["x", *learnt], outputs, epsilon=0.0, **mode)
        return save_onnx(tmp_path, onnx_graph([node], *ends, weights))

    stored = loaded(save(["y"]))
    assert stored.run({"x": [5]})[0]["y"].tolist() == [2]
    file = save(["y", "new_mean", "new_variance"], training_mode=1)
    for load in (stored.executor, lambda: loaded(file)):
        with pytest.raises(BatchlineError, match="its BatchNormalization was exported in training"):
            load()


def test_skl2onnx_pipeline_with_a_text_column(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    x = np.array([["cork"], ["brest"], ["dover"]])
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(x, [0, 1, 1])
    version = loaded(save_onnx(tmp_path, to_onnx(model, x[:1])))
    got = [row["output_probability"] for row in version.run(*({"X": row} for row in x))]
    np.testing.assert_allclose(got, model.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("rewritten", [False, True])
def test_external_data_beside_the_model_is_loaded(tmp_path, rewritten):
    model = onnx.load(models.linear_onnx(tmp_path))
    if rewritten:
        model.graph.node.append(helper.make_node("Cast", ["y"], ["z"], to=TensorProto.BFLOAT16))
        model.graph.output.append(edge("z", "BF16", ["batch", 3]))
    save_onnx(tmp_path, model, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_allclose(loaded(tmp_path).run({"x": X})[0]["y"], models.linear(X))
    (tmp_path / "weights").unlink()
    with pytest.raises(BatchlineError, match="'weights' is missing; register both"):
        loaded(tmp_path)


@pytest.mark.parametrize("where", ["initializer", "subgraph", "function"])
@pytest.mark.parametrize("location", ["../outside", "{}/outside", "a/../../outside", "..\\outside"])
def test_external_data_outside_the_folder_is_refused(tmp_path, where, location):
    (tmp_path / "outside").write_bytes(bytes(4))
    data = TensorProto(name="c", data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    data.external_data.add(key="location", value=location.format(tmp_path))
    constant = helper.make_node("Constant", [], ["c"], value=data)
    file = models.linear_onnx(tmp_path / "model")
    model = onnx.load(file)
    if where == "initializer":
        model.graph.initializer.append(data)
    elif where == "subgraph":
        branch = helper.make_graph([constant], "branch", [], [edge("c", shape=[])])
        model.graph.node.append(helper.make_node("If", ["x"], ["i"], then_branch=branch))
    else:
        model.functions.append(helper.make_function("own", "f", [], ["c"], [constant], []))
    file.write_bytes(model.SerializeToString())
    with pytest.raises(BatchlineError, match="outside the model's folder"):
        loaded(file)


def test_pickle_renamed_onnx_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "model.onnx").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(BatchlineError, match="not an ONNX model: it looks like a pickle"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "cut"),
    ],
)
def test_damaged_file_names_the_cause(tmp_path, content, message):
    file = models.linear_onnx(tmp_path)
    file.write_bytes(file.read_bytes()[:90] if content is None else content)
    with pytest.raises(BatchlineError, match=message):
        loaded(file)


def test_cuda_without_its_provider_fails_with_the_remedy(tmp_path):
    with pytest.raises(BatchlineError, match="onnxruntime-gpu"):
        loaded(models.linear_onnx(tmp_path), device="cuda:99")


def test_threads_are_set_and_do_not_spin(tmp_path):
    version = loaded(models.linear_onnx(tmp_path), {"runtime_options": {"threads": 3}})
    settings = version.executor().runtime._session.get_session_options()
    assert settings.intra_op_num_threads == 3
    assert settings.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(BatchlineError, match="runtime_options: unknown key `thread`"):
        loaded(tmp_path, {"runtime_options": {"thread": 3}})
