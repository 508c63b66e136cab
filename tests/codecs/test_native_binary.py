"""The binary form as docs/reference/binary.md gives it, written here without the codec."""

import json
import struct
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.codecs.native import binary_body
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BadRequest, BatchlineError, TooLarge

X = {"name": "x", "datatype": "INT16", "shape": [2, 2], "size": 8}
DATA = struct.pack("<4h", 1, 2, 3, 300)


def body(*blocks, data=DATA, items=({}, {"x": [5, 6]}, {}), **index):
    document = json.dumps({"items": [{"inputs": inputs} for inputs in items]}).encode()
    listed = [{"indexes": indexes, "tensors": tensors} for indexes, *tensors in blocks]
    index = json.dumps({"blocks": listed, **index}).encode()
    return b"BLB1" + struct.pack("<II", len(document), len(index)) + document + index + data


def rows(content, datatype="UINT8", whole_tensors=False):
    signature = Signature(inputs=(TensorSpec(name="x", datatype=datatype, shape=(2,)),))
    version = SimpleNamespace(signature=signature, whole_tensors=whole_tensors, axis_in_doubt=False)
    items, _ = binary_body.read_request(content, Limits()).check(version, Limits())
    return [row["x"].tolist() if isinstance(row, dict) else row.code for row in items.rows()]


def test_a_blocks_rows_go_to_the_items_it_names_and_fail_alone():
    assert rows(body(([2, 0], X))) == ["invalid_input", [5, 6], [1, 2]]
    assert rows(body(([0, 1], X), items=[{}, {}])) == [[1, 2], "invalid_input"]


def test_an_axis_counts_items_unless_the_version_takes_whole_tensors():
    content = body(([0], X | {"name": "", "shape": [1, 2, 2]}), items=[{}], layout="by_rank")
    assert rows(content, "INT64") == [[1, 2], [3, 300]]
    assert rows(content, "INT64", whole_tensors=True) == ["invalid_input"]


def test_a_tables_large_integers_stay_exact_beside_floats():
    cell = {"shape": [1, 1], "size": 8}
    a, b = {"name": "a", "datatype": "INT64"} | cell, {"name": "b", "datatype": "FP64"} | cell
    data = np.int64(2**53 + 1).tobytes() + np.float64(2).tobytes()
    content = body(([0], a, b), data=data, items=[{}], layout="table")
    assert rows(content, "INT64") == [[2**53 + 1, 2]]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"BLB2" + body(([0, 2], X))[4:], BadRequest),
        (body(([0, 2], X), data=DATA[:-1]), BadRequest),
        (body(([0, 2], X), data=DATA + b"\0"), BadRequest),
        (body(([0, 0], X)), BadRequest),
        (body(([0, 3], X)), BadRequest),
        (body(([0, -1], X)), BadRequest),
        (body(([0], X)), BadRequest),
        (body(([0, 2], X), ([2, 1], X), data=DATA * 2), BadRequest),
        (body(([0, 2], X, X), data=DATA * 2), BadRequest),
        (body(([0, 2], X), items=[{"x": [1, 2]}, {}, {}]), BadRequest),
        (body(([0, 2], X | {"datatype": "pickle"})), BadRequest),
        (body(([0, 2], X), layout="table"), BadRequest),
        (body(data=b"", items=[{"x": 1}], layout="table"), BadRequest),
        (body(([0, 2], X | {"shape": [2, 10**9, 0], "size": 0}), data=b""), TooLarge),
        (b"BLB1" + struct.pack("<II", 0, 2**31), TooLarge),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value.code,
)
def test_a_body_that_contradicts_itself_is_refused(content, error):
    with pytest.raises(error):
        rows(content)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["items", "by_rank", "table"]), st.data())
def test_a_damaged_body_raises_only_our_errors(layout, data):
    content = bytearray(body(([0], X | {"shape": [1, 2, 2]}), items=[{"": [1]}], layout=layout))
    for at in data.draw(st.lists(st.integers(0, len(content) - 1), max_size=2)):
        content[at] = data.draw(st.sampled_from(b'\0\xff09-"x[ '))
    with suppress(BatchlineError):
        assert rows(bytes(content))
