"""Frames go to a real server, and results come back as one."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import batchline
from batchline.client import predicting
from batchline.client.result_frame import result_frame
from batchline.codecs.native.output_columns import output_columns
from tests.support import models
from tests.support.models import tensor

LARGE = 2**53 + 1


def python_version(manager, folder, name, predict, inputs, outputs):
    config = {"signature": {"inputs": inputs, "outputs": outputs}}
    source = models.python_model(folder, predict)
    return manager.register(name, source, config=config, trust_code=True)


@pytest.fixture(scope="module")
def parity(manager, tmp_path_factory):
    predict = """
    n = inputs["Row number"]
    odd = n % 2
    return {
        "label": np.array(["even", "odd"], object)[odd],
        "probabilities": np.stack([1.0 - odd, 1.0 * odd], axis=1),
        "n": n,
        "error": odd == 1,
        "pair": np.stack([n, -n], axis=1),
        "when": inputs["when"],
    }
    """
    classes = ["even", "odd"]
    inputs = [tensor("Row number", "INT64"), tensor("when", "DATETIME", default="2000-01-01")]
    outputs = [
        tensor("label", "STRING", classes=classes),
        tensor("probabilities", "FP64", [2], classes=classes),
        tensor("n", "INT64"),
        tensor("error", "BOOL"),
        tensor("pair", "INT64", [2]),
        tensor("when", "DATETIME"),
    ]
    folder = tmp_path_factory.mktemp("parity")
    return python_version(manager, folder, "client-parity", predict, inputs, outputs)


COLUMNS = [
    *("label", "probabilities_even", "probabilities_odd", "n", "output.error", "pair", "when"),
    "error",
]


@pytest.mark.parametrize("binary", [True, False])
def test_results_have_the_callers_index_each_class_and_the_error(stack, parity, binary):
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 1), ("b", 0)], names=["shop", "till"])
    table = pd.DataFrame({"Row number": pd.array([LARGE, None, 4], "Int64")}, index=index)
    with batchline.Client(stack.url, stack.key, binary=binary) as client:
        results = client.predict(parity, table)
    scores = results.to_pandas()
    assert scores.index.equals(index)
    assert list(scores) == COLUMNS
    assert scores["n"].tolist() == [LARGE, pd.NA, 4]
    assert scores["output.error"].tolist() == [True, pd.NA, False]
    np.testing.assert_array_equal(scores["probabilities_odd"], [1, np.nan, 0])
    assert scores["label"].dropna().tolist() == ["odd", "even"]
    assert list(scores["pair"].iloc[2]) == [4, -4]
    assert scores["error"].isna().tolist() == [True, False, True]
    assert scores["error"].iloc[1].startswith("Row number: expected INT64")


def test_the_columns_are_those_asked_for_even_if_every_row_fails(client, parity):
    scores = client.predict(parity, pd.DataFrame({"Row number": ["x"]})).to_pandas()
    assert list(scores) == COLUMNS
    assert scores.drop(columns="error").isna().all(axis=None)
    items = [{"id": "first", "inputs": {"Row number": 1}}]
    stored = client.submit(parity, items, outputs=["probabilities"])
    for results in client.predict(parity, items, outputs=["probabilities"]), client.wait(stored):
        assert results.to_pandas().drop(columns="error").to_dict("index") == {
            "first": {"probabilities_even": 0, "probabilities_odd": 1}
        }


def test_names_match_as_in_a_job_and_other_columns_are_ignored_whatever_they_hold(manager, parity):
    others = {
        "period": pd.period_range("2024-01", periods=2, freq="M"),
        "bins": pd.cut([1, 5], 2),
        "objects": [object(), {1, 2}],
        "complex": [1j, 2j],
        "sparse": pd.arrays.SparseArray([0, 1]),
        "price": [Decimal("1.5"), None],
        "wait": pd.to_timedelta([1, None], "s"),
    }
    table = pd.DataFrame({"ROW_NUMBER": [1, 2]} | others)
    assert manager.predict(parity, table).stack("n").tolist() == [1, 2]
    results = manager.predict(parity, pd.DataFrame({"Row number": [object(), 1, "\ud800"]}))
    assert {at: e.path for at, e in results.errors.items()} == dict.fromkeys((0, 2), "Row number")
    with pytest.raises(batchline.BadRequest, match=r"^ROW_NUMBER: two columns"):
        manager.predict(parity, table[["ROW_NUMBER", "ROW_NUMBER"]])


def test_an_index_that_polars_read_as_a_column_without_a_name_feeds_no_input(manager, parity):
    csv = pd.DataFrame({"Row number": [7, 8]}).to_csv()
    table = pl.read_csv(csv.encode()).with_columns(wide=pl.lit(1, pl.Int128))
    assert manager.predict(parity, table).stack("n").tolist() == [7, 8]


def test_classes_that_are_written_alike_each_keep_a_column():
    frame = result_frame([{"p": [0.1, 0.9]}], [None], {"p": ["1", "1"]}, None)
    assert frame.drop(columns="error").to_dict("list") == {"p_1": [0.1], "output.p_1": [0.9]}


def test_contributions_to_several_targets_have_a_column_each():
    spec = batchline.TensorSpec("c", "FP64", (2, 2), columns=("a", "bias"))
    names = output_columns(batchline.Signature(on_request=(spec,)), ["c"])
    assert names == {"c": ["0_a", "0_bias", "1_a", "1_bias"]}


def test_a_nan_in_json_leaves_its_column_numbers():
    outputs = [{"y": "NaN", "p": [0.5, "-Infinity"]}, {"y": 1.5, "p": [0.25, 1.0]}]
    frame = result_frame(outputs, [None, None], {"p": ["a", "b"]}, None)
    assert frame.select_dtypes(float).sum().to_dict() == {"y": 1.5, "p_a": 0.75, "p_b": -np.inf}


MOMENTS = pd.Series(
    pd.to_datetime(["2024-01-01 10:00:00.000000001", None, "2024-07-01 10:00:00.0"])
)
NAIVE = ["2024-01-01T10:00:00.000000001", "2000-01-01", "2024-07-01T10:00:00"]
ZURICH = [f"{NAIVE[0]}+01:00", "2000-01-01", f"{NAIVE[2]}+02:00"]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize(
    ("when", "expected"),
    [
        (MOMENTS, NAIVE),
        (MOMENTS.dt.tz_localize("Europe/Zurich"), ZURICH),
        ([datetime.date(2024, 3, 1), None, None], ["2024-03-01", "2000-01-01", "2000-01-01"]),
    ],
)
def test_dates_keep_their_zone_and_their_nanoseconds(manager, parity, kind, when, expected):
    table = kind(pd.DataFrame({"Row number": pd.array([LARGE, 2, 3], "Int64"), "when": when}))
    results = manager.predict(parity, table)
    assert results.stack("when").tolist() == expected
    assert results.stack("n").tolist() == [LARGE, 2, 3]


def test_dates_outside_a_frame_are_dates_too(manager, parity):
    cells = [MOMENTS[0], pd.NaT, MOMENTS.to_numpy()[2]]
    results = manager.predict(parity, [{"Row number": 1, "when": cell} for cell in cells])
    assert results.stack("when").tolist() == NAIVE
    results = manager.predict(parity, {"Row number": np.arange(3), "when": MOMENTS.to_numpy()})
    assert results.stack("when").tolist() == NAIVE


ROWS = np.arange(4 * 10_001, dtype=np.float32).reshape(-1, 4) % 101


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, np.asarray, np.ndarray.tolist])
def test_more_rows_than_a_request_holds_come_back_in_order(manager, linear, kind):
    results = manager.predict(linear, kind(ROWS))
    np.testing.assert_array_equal(results.stack("y"), models.linear(ROWS))
    assert results.to_pandas().index.equals(pd.RangeIndex(len(ROWS)))


@pytest.mark.parametrize("kind", [scipy.sparse.coo_matrix, scipy.sparse.csr_array])
def test_each_row_of_a_sparse_matrix_is_an_item(manager, linear, kind):
    results = manager.predict(linear, kind(ROWS[:200]))
    np.testing.assert_array_equal(results.stack("y"), models.linear(ROWS[:200]))


def test_one_item_that_is_too_large_is_not_taken_for_many(manager, tmp_path):
    inputs, outputs = [tensor("x", "UINT8", [-1, -1])], [tensor("n", "INT64")]
    predict = 'return {"n": np.full(len(inputs["x"]), inputs["x"][0].size)}'
    ref = python_version(manager, tmp_path, "client-picture", predict, inputs, outputs)
    with pytest.raises(batchline.TooLarge):
        manager.predict(ref, np.zeros((4100, 4100), np.uint8))


def test_one_version_answers_a_whole_frame_though_its_alias_moves(
    connect, stack, manager, tmp_path, monkeypatch
):
    name = f"client-moving-{id(monkeypatch)}"
    for _ in range(2):
        manager.register(name, models.linear_onnx(tmp_path))
    manager.set_alias(name, "live", 1)
    answered = predicting.AdaptiveSize.answered

    def move_the_alias(size, *arguments):
        answered(size, *arguments)
        size.items = 100
        if manager.predict(name, ROWS[0]).version == 1:
            manager.set_alias(name, "live", 2)

    monkeypatch.setattr(predicting.AdaptiveSize, "answered", move_the_alias)
    monkeypatch.setattr(predicting, "_IN_FLIGHT", 1)
    results = connect(stack.url, stack.key).predict(name, pd.DataFrame(ROWS[:1200]))
    assert manager.predict(name, ROWS[0]).version == 2
    assert {result.version for result in results} == {results.version} == {1}
