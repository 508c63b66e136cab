"""What a table's columns may hold beyond their datatype: gaps, booleans and unused values."""

import numpy as np
import pytest

from batchline.core.config.version_config import STACK
from batchline.core.data.batchifiers import make_batchifier
from batchline.core.data.checks import check_columns, check_rows, with_nulls
from batchline.core.data.signature import Signature, TensorSpec

TABLE = Signature(
    (
        TensorSpec("floor_area", "FP64", (), min=0, nullable=True, booleans=True),
        TensorSpec("town", "STRING", (), nullable=True),
        TensorSpec("note", "STRING", (), optional=True, ignored=True),
    )
)
ROW = {"floor_area": 2, "town": "Lima"}


def plain(items):
    return [
        {name: array.tolist() for name, array in row.items()} if isinstance(row, dict) else str(row)
        for row in items.rows()
    ]


@pytest.mark.parametrize(
    ("row", "checked"),
    [
        (ROW | {"floor_area": True}, ROW | {"floor_area": 1}),
        (ROW | {"floor_area": None}, ROW | {"floor_area": np.nan}),
        (ROW | {"floor_area": "NaN"}, ROW | {"floor_area": np.nan}),
        (ROW | {"floor_area": -1}, "floor_area: -1.0 is below the minimum, 0"),
        (ROW | {"floor_area": "2"}, "floor_area: expected FP64 of shape [], got a string"),
        (ROW | {"town": None}, {"floor_area": 2}),
        (ROW | {"town": "NaN"}, {"floor_area": 2}),
        (ROW | {"town": np.nan}, {"floor_area": 2}),
        (ROW | {"town": "NA"}, ROW | {"town": "NA"}),
        (ROW | {"note": 17}, ROW),
        ({"floor_area": 2}, "town: expected STRING of shape [], got nothing"),
        ({"floor area": 2, "town": "Lima"}, ROW),
        (ROW | {"floor area": 3}, "floor area: unknown name; expected floor_area, town, note"),
    ],
)
def test_row_and_columns_are_checked_alike(row, checked):
    np.testing.assert_equal(plain(check_rows(TABLE, [row])), [checked])
    columns = {name: np.array([value], object) for name, value in row.items()}
    np.testing.assert_equal(plain(check_columns(TABLE, columns, 1)), [checked])


def test_vector_takes_nulls_and_booleans_only_where_its_spec_says_so():
    lenient = TensorSpec("x", "FP32", (3,), nullable=True, booleans=True)
    np.testing.assert_equal(lenient.fit([None, True, 0.5]), [np.nan, 1, 0.5])
    np.testing.assert_equal(lenient.fit_column(np.eye(3, dtype=bool)), np.eye(3))
    rows = [{"x": [None, 1, 1]}, {"x": [True, 1, 1]}]
    assert len(check_rows(Signature((TensorSpec("x", "FP32", (3,)),)), rows).errors) == 2


def test_checked_block_with_a_missing_text_passes_a_second_check():
    (block,) = check_rows(TABLE, [ROW | {"town": None}]).blocks
    assert plain(check_columns(TABLE, with_nulls(TABLE, block).tensors, 1)) == [{"floor_area": 2}]


GAPPY = Signature(
    (
        TensorSpec("count", "INT64", (), nullable=True),
        TensorSpec("town", "STRING", (), nullable=True, not_missing=("",)),
        TensorSpec("open", "BOOL", (), nullable=True),
        TensorSpec("since", "DATETIME", (), nullable=True),
        TensorSpec("floor", "INT8", (), default=3),
    )
)
CELLS = {
    "count": [2**62 + 1, None, 7, "NaN", "", 8],
    "town": ["Lima", "Lima", None, "", np.nan, "Bern"],
    "open": [True, False, None, True, np.nan, False],
    "since": ["2024-03-01", None, "NaT", "", np.nan, "2024-03-01 10:00Z"],
    "floor": [1, None, 1, 1, 1, None],
}


def test_columns_with_gaps_are_checked_in_one_pass(monkeypatch):
    rows = [dict(zip(CELLS, row, strict=True)) for row in zip(*CELLS.values(), strict=True)]
    one_by_one = plain(check_rows(GAPPY, rows))
    monkeypatch.delattr("batchline.core.data.checks.check_rows")
    items = check_columns(GAPPY, {n: np.array(cells, object) for n, cells in CELLS.items()}, 6)

    assert plain(items) == one_by_one
    assert one_by_one[0]["count"] == 2**62 + 1
    assert one_by_one[3] == {"town": "", "open": True, "since": "NaT", "floor": 1}
    assert sorted(block.indexes for block in items.blocks) == [[0, 5], [1, 3], [2], [4]]


def test_bad_cells_of_a_long_table_fail_only_their_own_rows():
    columns = {name: np.array(cells * 100, object) for name, cells in CELLS.items()}
    expected = plain(check_columns(GAPPY, columns, 600))
    for at in (0, 311, 599):
        columns["count"][at] = 0.5
        expected[at] = "count: expected INT64, got 0.5, not a whole number"
    items = check_columns(GAPPY, columns, 600)
    assert plain(items) == expected
    assert len(items.blocks) == 4


def test_items_with_different_gaps_share_a_table_models_call():
    items = check_columns(GAPPY, {n: np.array(cells, object) for n, cells in CELLS.items()}, 6)
    batchifier = make_batchifier(STACK, GAPPY, takes_gaps=True)
    (batch,) = batchifier.batches(items.blocks, 64, 0)
    order = np.argsort([index for block in batch for index in block.indexes])
    inputs = batchifier.batchify(batch)
    assert inputs["count"][order].tolist() == [2**62 + 1, None, 7, None, None, 8]
    assert inputs["town"][order].tolist() == ["Lima", "Lima", None, "", None, "Bern"]
