"""A row as people copy it from a file or a spreadsheet."""

import pytest

from batchline.core.errors import InvalidInput
from inference.try_it.form import TryForm
from tests.inference.try_it.test_parts import read, signature
from tests.support.models import tensor

ROW = signature(
    tensor("floor area", nullable=True), tensor("town", "STRING"), tensor("sold", "BOOL")
)


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("1.5,Lyon,true", ["1.5", "Lyon", "true"]),
        ("1,5;Lyon, Rhône;TRUE\r\n", ["1.5", "Lyon, Rhône", "true"]),
        ("1,5\ta;b;c\t0", ["1.5", "a;b;c", "false"]),
        ('NA,"a;b",1', ["", "a;b", "true"]),
        ("1,town,1", ["1", "town", "true"]),
        ("\ufeffid,Sold,town,floor_area\n7,False,Lyon,2\n\n", ["2", "Lyon", "false"]),
        # One and a half, or fifteen hundred: the check of the item refuses it.
        ("1,500\tLyon\t1", ["1,500", "Lyon", "true"]),
    ],
)
def test_a_row_fills_each_cell(text, cells):
    assert list(TryForm(ROW, None).from_row(text).values()) == cells


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,Lyon", "expected 3 cells, got 2"),
        ("1,Lyon,true\n2,Nice,false", "paste one row"),
        ("town,sold\nLyon,true", "the header lacks floor area"),
        ("town,sold,floor area\nLyon,true", "the header has 3 cells, and the row 2"),
    ],
)
def test_a_row_that_does_not_fit_says_why(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        TryForm(ROW, None).from_row(text)


def test_a_vector_takes_a_row_in_place_of_json():
    assert read(tensor("x", shape=[2]), "5.1, 3") == {"x": [5.1, 3]}
    assert read(tensor("x", shape=[2]), "a;b\n5,1;3") == {"x": [5.1, 3]}
    assert read(tensor("x", shape=[2], columns=["a", "b"]), "b,id,a\n1,2,3") == {"x": [3, 1]}
    with pytest.raises(InvalidInput, match="paste one row"):
        read(tensor("x", shape=[2]), "1.5,2.5\n3.5,4.5")
