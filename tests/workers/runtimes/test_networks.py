"""PyTorch and TensorFlow give through a worker what they give directly."""

import numpy as np
import pytest

from batchline.core.errors import BatchlineError
from tests.support.inspected import inspected, loaded
from tests.support.models import tensor, write_files
from tests.workers.runtimes.served import assert_same, served, version_of

pytestmark = pytest.mark.heavy

X = np.random.default_rng(0).random((5, 4), np.float32)
ROWS = [{"x": row} for row in X.tolist()]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3)
            )

        def forward(self, x):
            return self.layers(x)

    return Network().eval().requires_grad_(False)


def export(torch, network, file):
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(network, (torch.ones(2, 4),), dynamic_shapes=shapes), file
    )
    return file


@pytest.mark.small
def test_torch_export_matches_its_module(stack, torch, network, tmp_path):
    ref = stack.register("exported", export(torch, network, tmp_path / "net.pt2"), trust_code=True)
    assert_same(served(stack, ref, ROWS)["output_0"], network(torch.from_numpy(X)).numpy())
    assert not version_of(stack, ref)["runs_alone"]


def test_torch_export_with_keywords_constants_and_named_outputs(torch, tmp_path):
    class Tokens(torch.nn.Module):
        def forward(self, ids, times, *, weight):
            return {"total": (ids * weight).sum(1) * times, "more": [ids + 1]}

    axes = {0: torch.export.Dim("batch", max=16), 1: torch.export.Dim("length")}
    program = torch.export.export(
        Tokens(),
        (torch.ones(2, 3, dtype=torch.int64), 2),
        {"weight": torch.ones(2, 3, dtype=torch.bfloat16)},
        dynamic_shapes={"ids": axes, "times": None, "weight": axes},
    )
    torch.export.save(program, tmp_path / "model.pt2")
    version = inspected(tmp_path)

    assert [str(spec) for spec in version.config.signature.inputs] == [
        "INT64 of shape [-1]",
        "BF16 of shape [-1]",
    ]
    assert version.config.batching.max_items == 16
    first, second = version.run({"ids": [1, 2], "weight": [1, 0.5]}, {"ids": [3], "weight": [1]})
    assert (first["total"], second["total"], second["more.0"].tolist()) == (4, 6, [4])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_is_used_and_stays_close(torch, network, tmp_path, precision):
    export(torch, network, tmp_path / "model.pt2")
    version = inspected(tmp_path, {"runtime_options": {"precision": precision}})
    got = np.array([row["output_0"] for row in version.run(*ROWS)])
    assert got.dtype == np.float32
    assert 1e-6 < np.abs(got - network(torch.from_numpy(X)).numpy()).max() < 0.02
    assert not version.inspection.runs_alone


@pytest.mark.small
def test_program_that_cannot_run_in_the_precision_is_refused(torch, network, tmp_path):
    class Casting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return self.network(x.float())

    export(torch, Casting(), tmp_path / "model.pt2")
    with pytest.raises(BatchlineError, match=r"precision: .*convert the model before you export"):
        loaded(tmp_path, {"runtime_options": {"precision": "fp16"}})
    (row,) = loaded(tmp_path, {"runtime_options": {"precision": "fp32"}}).run(ROWS[0])
    assert_same(row["output_0"], network(torch.from_numpy(X)).numpy()[0])


def trace(torch, network, file):
    torch.jit.trace(network, torch.ones(2, 4), check_trace=False).save(file)


EXAMPLES = {"examples": [{"inputs": {"input": [1, 2, 3, 4]}}]}


@pytest.mark.small
@pytest.mark.parametrize("save", [export, trace])
@pytest.mark.parametrize("operator", ["dropout", "batch_norm"])
def test_training_mode_is_refused_also_when_stored(torch, tmp_path, save, operator):
    layer = {"dropout": torch.nn.Dropout(0.5), "batch_norm": torch.nn.BatchNorm1d(4)}[operator]
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), layer)
    save(torch, model.eval(), tmp_path / "model.pt2")
    stored = loaded(tmp_path, EXAMPLES)
    save(torch, model.train(), tmp_path / "model.pt2")
    for load in (stored.executor, lambda: loaded(tmp_path, EXAMPLES)):
        with pytest.raises(BatchlineError, match=rf"its {operator} .* call model\.eval\(\)"):
            load()


@pytest.mark.parametrize("save", [export, trace])
def test_training_mode_that_changes_nothing_is_served(torch, tmp_path, save):
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1), nn.Dropout(0.0)
    ).requires_grad_(False)
    save(torch, model.train(), tmp_path / "model.pt2")
    (row,) = loaded(tmp_path, EXAMPLES).run({"input": X[0]})
    assert_same(row["output_0"], model(torch.from_numpy(X)).numpy()[0])


@pytest.mark.parametrize("save", [export, trace])
def test_torch_graph_shows_a_sigmoid(torch, tmp_path, save):
    for last, expected in ((torch.nn.Sigmoid(), True), (torch.nn.Tanh(), False)):
        model = torch.nn.Sequential(torch.nn.Linear(4, 1), last, torch.nn.Flatten(0))
        save(torch, model, tmp_path / "model.pt2")
        runtime = loaded(tmp_path, EXAMPLES).executor().runtime
        assert runtime.gives_probabilities("output_0") is expected


def test_torchscript_in_a_triton_folder(stack, torch, network, tmp_path):
    settings = """
        backend: "pytorch" max_batch_size: 8
        input [{ name: "INPUT__0" data_type: TYPE_FP32 dims: [4] }]
        output [{ name: "OUTPUT__0" data_type: TYPE_FP32 dims: [3] }]
    """
    write_files(tmp_path, {"config.pbtxt": settings, "1/model.pt": b""})
    torch.jit.trace(network, torch.ones(2, 4)).save(tmp_path / "1/model.pt")
    ref = stack.register("traced", tmp_path, trust_code=True)
    outputs = served(stack, ref, [{"INPUT__0": row["x"]} for row in ROWS])
    assert_same(outputs["OUTPUT__0"], network(torch.from_numpy(X)).numpy())


def test_torchscript_gets_its_signature_from_an_example(torch, network, tmp_path):
    torch.jit.script(network.train()).save(tmp_path / "model.pt")
    version = inspected(tmp_path, {"examples": [{"inputs": {"x": [1, 2, 3, 4]}}]})
    assert str(version.config.signature.inputs[0]) == "FP32 of shape [4]"
    expected = network.eval()(torch.from_numpy(X)).numpy()
    assert_same([row["output_0"] for row in version.run(*ROWS)], expected)


def test_torch_model_saved_by_mlflow(stack, torch, network, tmp_path):
    import mlflow.pytorch

    mlflow.pytorch.save_model(network, tmp_path / "saved", input_example=X, pip_requirements=[])
    ref = stack.register("torch-mlflow", tmp_path / "saved", trust_code=True)
    assert_same(served(stack, ref, ROWS)["output_0"], network(torch.from_numpy(X)).numpy())


def test_checkpoint_is_refused_with_the_remedy(torch, network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "model.pt")
    with pytest.raises(BatchlineError, match=r"torch\.export\.save"):
        loaded(tmp_path)


def test_cuda_that_is_absent_is_an_error(torch, network, tmp_path):
    export(torch, network, tmp_path / "model.pt2")
    with pytest.raises(BatchlineError, match="sees no cuda:99"):
        loaded(tmp_path, device="cuda:99")


@pytest.mark.small
def test_saved_model_matches_its_signature(stack, tmp_path):
    import tensorflow as tf

    class Scorer(tf.Module):
        weights = None

        @tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.string)])
        def score(self, x, name):
            return {"y": x @ self.weights, "greeting": "hello " + name}

    model = Scorer()
    model.weights = tf.Variable(X[:4, :3])
    tf.saved_model.save(model, str(tmp_path / "saved"), signatures=model.score)
    ref = stack.register("saved", tmp_path / "saved", trust_code=True)

    names = ["a", "", "zürich", "b c", "d"]
    outputs = served(stack, ref, [row | {"name": n} for row, n in zip(ROWS, names, strict=True)])
    direct = model.score(X, names)
    assert_same(outputs["y"], direct["y"].numpy())
    assert outputs["greeting"] == [text.decode() for text in direct["greeting"].numpy()]
    assert not version_of(stack, ref)["runs_alone"]


def test_keras_export_by_signature_key_and_graph_names(tmp_path):
    import keras

    model = keras.Sequential([keras.Input([4], name="features"), keras.layers.Dense(3)])
    model.export(str(tmp_path))
    with pytest.raises(BatchlineError, match="it has serve, serving_default"):
        loaded(tmp_path, {"runtime_options": {"signature_key": "other"}})
    signature = {"inputs": [tensor("x", shape=[4], tensor="serve_features:0")]}
    config = {"runtime_options": {"signature_key": "serve"}, "signature": signature}
    rows = inspected(tmp_path, config).run(*ROWS)
    assert_same([row["output_0"] for row in rows], np.asarray(model(X)))


def test_keras_graph_shows_which_outputs_are_probabilities(tmp_path):
    import keras

    x = keras.Input([4])
    heads = {name: keras.layers.Dense(2, name)(x) for name in ("linear", "sigmoid", "softmax")}
    keras.Model(x, heads).export(str(tmp_path))
    runtime = loaded(tmp_path).executor().runtime
    assert [runtime.gives_probabilities(name) for name in heads] == [False, True, True]
