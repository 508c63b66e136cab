"""Whether a classifier's output holds logits or probabilities is read, tried or declared."""

from base64 import b64encode

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto
from onnx.helper import make_node

from batchline.core.config.version_config import Choice
from batchline.core.errors import InvalidConfig
from tests.support.inspected import inspected, loaded
from tests.support.models import edge, onnx_graph, python_model, save_onnx, tensor
from tests.translators.test_served import png
from tests.translators.test_texts import WORDS, write

RED = {"image": png("red")}
LOGITS = np.array([7.0, 0, 0])
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum()
SIGMOID = 1 / (1 + np.exp(-LOGITS))


def colours(folder, output, *last_steps):
    """A model whose logits are 7 times each channel's mean, followed by `last_steps`."""
    nodes = [
        make_node("ReduceMean", ["pixels", "axes"], ["means"], keepdims=0),
        make_node("Mul", ["means", "seven"], ["step0"]),
    ]
    for n, (operator, *more) in enumerate(last_steps):
        nodes.append(make_node(operator, [f"step{n}", *more], [f"step{n + 1}"]))
    nodes.append(make_node("Identity", [f"step{len(last_steps)}"], [output]))
    ends = [edge("pixels", shape=["batch", 3, 4, 4])], [edge(output, shape=["batch", 3])]
    weights = {"axes": [2, 3], "seven": np.float32(7), "zero": np.float32(0)}
    return save_onnx(folder, onnx_graph(nodes, *ends, weights))


def classifier(file, **options):
    options = {"mean": [0], "std": [1], "labels": ["red", "green", "blue"], **options}
    return loaded(file, {"translator": {"name": "image-classification", "options": options}})


def stored_without_activation(model):
    choice = model.config.translator
    options = {key: value for key, value in choice.options.items() if key != "activation"}
    config = replace(model.config, translator=Choice(choice.name, options))
    model.version = replace(model.version, config=config)
    return model


@pytest.mark.parametrize(
    ("output", "steps", "activation", "scores"),
    [
        ("dense_1", [["Softmax"]], "none", SOFTMAX),
        ("logits", [["Sigmoid"]], "none", SIGMOID),
        ("dense_1", [["Softmax"], ["Add", "zero"]], "none", SOFTMAX),
        ("dense_1", [["LogSoftmax"]], "softmax", SOFTMAX),
        ("output", [], "softmax", SOFTMAX),
        ("before_softmax", [], "softmax", SOFTMAX),
    ],
)
def test_activation_does_not_depend_on_the_name(tmp_path, output, steps, activation, scores):
    model = classifier(colours(tmp_path, output, *steps))
    assert model.config.translator.options["activation"] == activation
    np.testing.assert_allclose(model.run(RED)[0]["scores"], scores, rtol=1e-5)
    stored = stored_without_activation(model)
    np.testing.assert_allclose(stored.run(RED)[0]["scores"], scores, rtol=1e-5)


def test_activation_in_doubt_must_be_declared(tmp_path):
    file = colours(tmp_path, "output", ["Sigmoid"], ["Add", "zero"])
    with pytest.raises(InvalidConfig, match="add `activation: none` for probabilities"):
        classifier(file)
    declared = classifier(file, activation="none")
    np.testing.assert_allclose(declared.run(RED)[0]["scores"], SIGMOID, rtol=1e-5)
    assert stored_without_activation(declared).run(RED)[0]["labels"][0] == "red"


@pytest.mark.parametrize(("last_step", "output"), [("Identity", "output"), ("Sigmoid", "logits")])
def test_table_gives_probabilities_whatever_the_output_is_named(tmp_path, last_step, output):
    nodes = [make_node("Add", ["x", "two"], ["sum"]), make_node(last_step, ["sum"], [output])]
    ends = [edge("x", shape=["batch", 1])], [edge(output, shape=["batch", 1])]
    file = save_onnx(tmp_path, onnx_graph(nodes, *ends, {"two": np.float32(2)}))
    model = loaded(file, {"translator": {"name": "table", "options": {"labels": ["no", "yes"]}}})
    yes = 1 / (1 + np.exp(-3))
    for row in (*model.run({"x": 1}), *stored_without_activation(model).run({"x": 1})):
        np.testing.assert_allclose(row["probabilities"], [1 - yes, yes], rtol=1e-5)


@pytest.mark.parametrize("last_step", ["Identity", "Sigmoid"])
def test_rerankers_sigmoid_is_applied_once(tmp_path, last_step):
    nodes = [
        make_node("Cast", ["attention_mask"], ["ones"], to=TensorProto.FLOAT),
        make_node("ReduceSum", ["ones", "axes"], ["tokens"]),
        make_node(last_step, ["tokens"], ["logits"]),
    ]
    names = ("input_ids", "attention_mask")
    inputs = [edge(name, "INT64", ["batch", "length"]) for name in names]
    graph = onnx_graph(nodes, inputs, [edge("logits", shape=["batch", 1])], {"axes": [1]})
    write(tmp_path, {"vocab.txt": "\n".join(WORDS), "tokenizer_config.json": {"max_len": 99}})
    model = loaded(save_onnx(tmp_path, graph), {"translator": "reranking"})
    pair = {"query": "good", "text": "bad"}
    for row in (*model.run(pair), *stored_without_activation(model).run(pair)):
        assert row["score"] == pytest.approx(1 / (1 + np.exp(-5)))


def test_labels_are_the_classes_of_the_signature(tmp_path):
    labels, _ = classifier(colours(tmp_path, "logits")).version.signature.outputs
    assert labels.classes == ("red", "green", "blue")


def test_own_code_gets_no_made_up_input_where_an_example_decides(tmp_path):
    predict = 'return {"y": np.tile([-2.0, 3.0], (len(x), 1))} if (x == 0).all() else exit(3)'
    signature = {"inputs": [tensor("x", shape=[3, 2, 2])], "outputs": [tensor("y", shape=[2])]}
    config = {
        "signature": signature,
        "translator": {"name": "image-classification", "options": {"mean": [0], "std": [1]}},
        "examples": [{"inputs": {"image": {"b64": b64encode(png("black")).decode()}}}],
    }
    model = inspected(python_model(tmp_path, predict), config)
    assert model.config.translator.options["activation"] == "softmax"
