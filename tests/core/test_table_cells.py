"""What a table's columns may hold beyond their datatype: gaps, booleans and unused values."""

import numpy as np
import pytest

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
