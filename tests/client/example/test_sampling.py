"""What an example of each kind becomes, and what of it leaves the caller."""

import datetime
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from batchline.client.example.sampling import sample_example
from batchline.client.saving import SavedModel
from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest
from batchline.core.samples.sample import MAX_ROWS, parse_sample


def sampled(example, keep_rows=True, answer=None, **model):
    """The sample as the server reads it."""
    saved = SavedModel(VersionConfig(), answer or (lambda _: {}), **model)
    return parse_sample(to_data(sample_example(example, saved, keep_rows)))


def by_position(sample, name):
    return [row.cells[name] for row in sorted(sample.rows, key=lambda row: row.position)]


@pytest.fixture(scope="module")
def customers():
    random, count = np.random.default_rng(1), 3000
    frame = pd.DataFrame(
        {
            "id": 7_300_000_017 + 1009 * np.arange(count),
            "note": [f"remark {at} " + "z" * (at % 7) for at in range(count)],
            "spend": random.normal(50, 10, count),
            "visits": pd.array(random.integers(0, 9, count), "Int64"),
            "town": random.choice(["Bern", "Basel", "Chur"], count).astype(object),
        },
        index=np.arange(count)[::-1],
    )
    for position, name, value in [(11, "spend", np.nan), (1700, "visits", pd.NA),
                                  (2222, "town", "Zürich"), (2900, "town", None)]:  # fmt: skip
        frame.iloc[position, frame.columns.get_loc(name)] = value
    return frame


NOON = pd.to_datetime(["2024-07-01 12:00", None]).as_unit("us")
CATEGORY = {"dtype": "category"}


@pytest.mark.parametrize(
    ("values", "spec", "cells"),
    [
        (
            pd.array([2**53 + 1, None], "Int64"),
            {"datatype": "INT64", "dtype": "Int64"},
            [2**53 + 1, None],
        ),
        (np.float32([0.5, np.inf]), {"datatype": "FP32", "dtype": "float32"}, [0.5, "Infinity"]),
        (pd.array([True, None], "boolean"), {"datatype": "BOOL", "dtype": "boolean"}, [True, None]),
        (
            pd.array([1, None], "int8[pyarrow]"),
            {"datatype": "INT8", "dtype": "int8[pyarrow]"},
            [1, None],
        ),
        (
            pd.Series([True, np.nan], dtype=object),
            {"datatype": "BOOL", "dtype": "object"},
            [True, None],
        ),
        (
            pd.Series(["é", None], dtype=object),
            {"datatype": "STRING", "dtype": "object", "none_is_missing": True},
            ["é", None],
        ),
        (
            pd.Categorical([30, None], [30, 10, 20], ordered=True),
            CATEGORY
            | {
                "datatype": "INT64",
                "categories": [30, 10, 20],
                "ordered": True,
                "categories_dtype": "int64",
            },
            [30, None],
        ),
        (
            pd.cut([1, 9], [0, 5]),
            CATEGORY
            | {
                "datatype": "STRING",
                "categories": ["(0, 5]"],
                "ordered": True,
                "categories_dtype": "interval[int64, right]",
            },
            ["(0, 5]", None],
        ),
        (NOON, {"datatype": "DATETIME", "dtype": "datetime64[us]"}, ["2024-07-01T12:00:00", None]),
        (
            NOON.tz_localize(ZoneInfo("Europe/Zurich")),
            {"datatype": "DATETIME", "dtype": "datetime64[us]", "zone": "Europe/Zurich"},
            ["2024-07-01T12:00:00+02:00", None],
        ),
        (
            NOON.tz_localize("-03:30"),
            {"datatype": "DATETIME", "dtype": "datetime64[us]", "zone": "-03:30"},
            ["2024-07-01T12:00:00-03:30", None],
        ),
        (
            [datetime.date(2024, 2, 29), np.nan],
            {"datatype": "DATETIME", "dtype": "date"},
            ["2024-02-29", None],
        ),
        (
            pd.to_timedelta(["26h", None]).as_unit("s"),
            {"datatype": "STRING", "dtype": "timedelta64[s]"},
            ["1 days 02:00:00", None],
        ),
        (pd.arrays.SparseArray([0.0, 2.0]), {"datatype": "FP64", "dtype": "float64"}, [0, 2]),
        (
            pd.array(["NA", None], "string"),
            {"datatype": "STRING", "dtype": "string", "not_missing": ["NA"]},
            ["NA", None],
        ),
        ([[1, 2], [3]], {"datatype": "INT64", "shape": [-1]}, [[1, 2], [3]]),
    ],
)
def test_a_pandas_column_keeps_its_dtype_and_its_values(values, spec, cells):
    sample = sampled(pd.DataFrame({"größe m²": values}))
    assert to_data(sample.columns) == [{"name": "größe m²", "shape": []} | spec]
    assert by_position(sample, "größe m²") == cells


def test_a_polars_frame_is_described_as_its_pandas_twin_is():
    frame = pl.DataFrame(
        {
            "whole": pl.Series([1, 2], dtype=pl.Int32),
            "gappy": [1, None],
            "flag": [True, False],
            "size": pl.Series(["L", None], dtype=pl.Enum(["S", "L"])),
            "at": pl.Series([datetime.datetime(2024, 7, 1, 12), None]).dt.replace_time_zone("CET"),
        }
    )
    ours, theirs = sampled(frame), sampled(frame.to_pandas())
    fields = ("name", "datatype", "dtype", "zone", "categories", "ordered")
    for one, other in zip(ours.columns, theirs.columns, strict=True):
        assert [getattr(one, key) for key in fields] == [getattr(other, key) for key in fields]
    assert (ours.rows, ours.profiles) == (theirs.rows, theirs.profiles)


@pytest.mark.parametrize(
    ("example", "named", "columns"),
    [
        (np.ones((3, 2, 4), np.float32), False, {"x": "FP32 of shape [2, 4]"}),
        (sparse.coo_matrix(np.eye(3)), False, {"x": "FP64 of shape [3]"}),
        ([[1, 2.5], [3, None]], False, {"x": "FP64 of shape [2]"}),
        (("good", "bad"), False, {"x": "STRING of shape []"}),
        (np.array(["good", "bad"]), False, {"x": "STRING of shape []"}),
        (pd.Series(["good"], name="review"), True, {"review": "STRING of shape []"}),
        (pl.Series([1.5]), False, {"x": "FP64 of shape []"}),
        ([["a", 1], ["b", 2]], False, {"x0": "STRING of shape []", "x1": "INT64 of shape []"}),
        (
            [{"a": 1}, {"a": 2.5, "b": True}],
            True,
            {"a": "FP64 of shape []", "b": "BOOL of shape []"},
        ),
        ({"a": 1, "b": "text"}, True, {"a": "INT64 of shape []", "b": "STRING of shape []"}),
        ({"ids": np.ones((2, 5), np.int32)}, True, {"ids": "INT32 of shape [5]"}),
    ],
)
def test_every_kind_of_example_gives_its_columns(example, named, columns):
    sample = sampled(example)
    assert (sample.named, {column.name: str(column) for column in sample.columns}) == (
        named,
        columns,
    )
    assert len(sample.rows) == sample.row_count


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (pd.DataFrame({"a": []}), "example: it has no rows"),
        (iter([1]), "example: expected a DataFrame"),
        (pd.DataFrame({"ticket": [1, "A7"]}), "example, column 'ticket': it mixes int and str"),
        ([{"a": object()}], "example, column 'a': .* cannot be sent"),
        ({"a": [1, 2], "b": [1]}, "differ in their number of rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns have this name"),
    ],
)
def test_an_example_that_cannot_be_used_is_refused_by_name(example, message):
    with pytest.raises(BadRequest, match=message):
        sampled(example)


def test_the_rows_show_each_gap_category_and_extreme_and_are_always_the_same(customers):
    sample = sampled(customers)
    chosen = customers.iloc[[row.position for row in sample.rows]]
    assert len(chosen) <= MAX_ROWS
    assert chosen.iloc[:2].notna().all(axis=None)
    assert chosen.isna().any().tolist() == customers.isna().any().tolist()
    assert set(chosen.town.dropna()) == {"Bern", "Basel", "Chur", "Zürich"}
    assert chosen.spend.agg(["min", "max"]).equals(customers.spend.agg(["min", "max"]))
    assert [row.cells["id"] for row in sample.rows] == chosen["id"].tolist()
    assert sampled(customers.copy()).digest == sample.digest


def test_a_large_example_is_drawn_from_and_its_rows_keep_their_numbers():
    sample = sampled(np.arange(250_000.0)[:, None] + 0.5)
    assert (sample.row_count, sample.profiles["x"][0].count) == (250_000, 200_000)
    assert all(row.cells["x"] == [row.position + 0.5] for row in sample.rows)
    assert max(row.position for row in sample.rows) > 249_000


def test_the_statistics_are_those_of_pandas_and_list_nothing_rare(customers):
    profiles = {name: each[0] for name, each in sampled(customers).profiles.items()}
    spend, town = profiles["spend"], profiles["town"]
    assert (spend.count, spend.missing, spend.distinct) == (3000, 1, 2999)
    assert (spend.mean, spend.std) == pytest.approx(
        (customers.spend.mean(), customers.spend.std(ddof=0))
    )
    assert spend.quantiles[25] == customers.spend.quantile(0.25, interpolation="nearest")
    assert dict(town.top) == customers.town.value_counts().drop("Zürich").to_dict()
    assert dict(profiles["visits"].top) == customers.visits.value_counts().to_dict()
    assert (profiles["note"].top, profiles["note"].measure) == ((), "length")
    assert profiles["id"].top == ()
    assert not set(profiles["id"].quantiles) & set(customers["id"])


def test_columns_that_the_model_does_not_read_stay_at_home(customers):
    frame = customers.assign(label=object())
    sample = sampled(frame, columns=("id", "Spend", "town"), unread=frozenset({"id"}))
    assert [column.name for column in sample.columns] == list(sample.profiles) == ["spend", "town"]
    assert b"remark" not in msgspec.json.encode(sample)


def test_without_rows_only_names_and_dtypes_leave(customers):
    frame = customers[["spend", "town"]].astype({"town": "category"})
    sent = to_data(sampled(frame, keep_rows=False, answer=lambda _: pytest.fail("it was run")))
    assert set(sent) == {"format", "columns"}
    assert [column["dtype"] for column in sent["columns"]] == ["float64", "category"]
    assert "Bern" not in str(sent)


def test_random_outputs_and_rows_that_the_model_refuses_are_left_out(customers, caplog):
    def answer(rows):
        return {"visits": rows.visits.to_numpy(int), "luck": np.random.default_rng().random(1)}

    sample = sampled(customers, answer=answer)
    assert all(row.answer == {"visits": row.cells["visits"]} for row in sample.rows)
    assert "fails on row 1700" in caplog.text
    assert "each call: luck" in caplog.text
    with pytest.raises(BadRequest, match=r"example, row \d+: the model itself fails .*KeyError"):
        sampled(customers, answer=lambda rows: rows["absent"])
