from copy import copy

import numpy as np
import pytest
from onnx.helper import make_node

from batchline.core.errors import BatchlineError, InvalidConfig
from tests.support.executors import executor_for, run, specs
from tests.support.inspected import loaded
from tests.support.models import edge, onnx_graph, save_onnx
from tests.translators.test_activation import stored_without_activation

COLUMNS = [
    "age",
    {"name": "income", "missing": [-999.9]},
    {"name": "city", "categories": ["Oslo", "Lima"], "optional": True},
    {"name": "plan", "categories": [10, 20], "one_hot": True, "unknown": "missing"},
    {"name": "member", "datatype": "BOOL", "fill": 0},
]
ROW = {"member": True, "plan": 20, "city": "Lima", "income": 5, "age": 30}


def table(predict, inputs, outputs, **options):
    return executor_for(predict, inputs, outputs, translator={"name": "table", "options": options})


def echo(columns=COLUMNS, spec=("FP32", 6)):
    return table(lambda inputs: {"y": inputs["x"]}, specs(x=spec), specs(y=spec), columns=columns)


def test_columns_in_any_order_fill_the_models_row():
    assert run(echo(), ROW) == [{"y": [30, 5, 1, 0, 1, 1]}]


def test_declared_missing_values_become_nan_or_their_fill():
    marked = {"age": 1, "income": -999.9, "city": None, "plan": 30}
    for result in run(echo(), marked, marked | {"income": "NaN"}, {"age": 1, "plan": 0}):
        np.testing.assert_array_equal(result["y"], [1, np.nan, np.nan, 0, 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": None}, "age: expected FP32 of shape [], got null"),
        ({"age": "NaN"}, "age: this column cannot be missing, got NaN"),
        ({"age": 1e39}, "age: 1e+39 is outside the range of FP32"),
        ({"city": "Rome"}, "city: unknown category; expected Oslo, Lima"),
        ({"town": "Oslo"}, "town: unknown name"),
    ],
)
def test_bad_cell_fails_its_row_alone(change, message):
    bad, good = run(echo(), ROW | change, ROW)
    assert str(bad).startswith(message)
    assert good == {"y": [30, 5, 1, 0, 1, 1]}


def test_model_with_an_input_a_column_gets_scalars_and_gives_labels():
    def model(inputs):
        assert inputs["age"].shape[1:] == (1,)
        return {"p": np.where(inputs["city"] == "other", 0.25, inputs["age"][:, 0] / 100)}

    executor = table(
        model,
        specs(age=("INT64", 1), city=("STRING",)),
        specs(p=("FP32",)),
        columns=[{"name": "city", "missing": ["NA", ""], "fill": "other"}],
        labels=["stays", "leaves"],
    )
    assert run(executor, {"age": 75, "city": "Oslo"}, {"age": 75, "city": "NA"}) == [
        {"label": "leaves", "probabilities": [0.25, 0.75], "classes": ["stays", "leaves"]},
        {"label": "stays", "probabilities": [0.75, 0.25], "classes": ["stays", "leaves"]},
    ]


@pytest.mark.parametrize(
    ("columns", "spec", "message"),
    [
        (COLUMNS[:2], ("FP32", 6), "they give 2 numbers; the model takes x"),
        (["a", "a"], ("FP32", 2), "2 columns are named 'a'"),
        ([{"name": "a", "optional": True}], ("INT64", 1), "INT64 has no NaN"),
        ([{"name": "a", "missing": ["NA"]}], ("FP32", 1), "must fit the column"),
        ([{"name": "a", "datatype": "STRING"}], ("FP32", 1), "STRING cannot feed x"),
        ([{"name": "a", "categories": ["b"], "fill": "c"}], ("FP32", 1), "fill must be one of"),
        (["a"], ("FP32",), "the model has no a"),
    ],
)
def test_columns_that_cannot_work_are_named(columns, spec, message):
    with pytest.raises(InvalidConfig, match=message):
        echo(columns, spec)


def classifier(folder, output, steps, width, **options):
    """A graph whose logits are its inputs, followed by `steps`, under the `table` translator."""
    names = ["x", *(f"step{n}" for n in range(len(steps)))]
    nodes = [make_node(step, [names[n]], [names[n + 1]]) for n, step in enumerate(steps)]
    nodes.append(make_node("Identity", [names[-1]], [output]))
    ends = ([edge(name, shape=["batch", width])] for name in ("x", output))
    options = {"columns": ["a", "b"][-width:], "labels": ["no", "yes"], **options}
    config = {
        "translator": {"name": "table", "options": options},
        "examples": [{"inputs": dict.fromkeys(options["columns"], -2)}],
    }
    return loaded(save_onnx(folder, onnx_graph(nodes, *ends)), config)


@pytest.mark.parametrize(
    ("output", "steps", "row"),
    [
        ("output", [], {"a": -2, "b": 3}),
        ("output", [], {"b": 5}),
        ("logits", ["Softmax"], {"a": -2, "b": 3}),
        ("logits", ["Sigmoid"], {"b": 5}),
    ],
)
def test_logits_become_probabilities_once_whatever_their_name(tmp_path, output, steps, row):
    model = classifier(tmp_path, output, steps, len(row))
    for version in (model, stored_without_activation(copy(model))):
        (result,) = version.run(row)
        np.testing.assert_allclose(result["probabilities"], [0.0066929, 0.9933071], atol=1e-6)
    assert model.version.signature.outputs[1].classes == ("no", "yes")


def test_number_outside_0_to_1_is_never_given_as_a_probability(tmp_path):
    with pytest.raises(BatchlineError, match=r"not probabilities.*activation: softmax"):
        classifier(tmp_path, "output", [], 2, activation="none")
