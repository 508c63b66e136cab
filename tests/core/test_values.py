"""Values become arrays exactly, or not at all, by the fast way and the slow way alike."""

import gc
import json
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.codecs.tensors import json_tensors
from batchline.core.data.checks import check_columns
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, Misfit, cast
from batchline.core.data.values import to_array

LIMITS = Limits()
numbers = (
    st.integers(-(2**65), 2**65)
    | st.integers(-300, 300)
    | st.floats(allow_nan=False, allow_infinity=False)
)
nested = st.recursive(
    numbers | st.sampled_from([True, None, "1"]), lambda inner: st.lists(inner, max_size=3)
)
rectangles = st.integers(1, 40).flatmap(
    lambda n: st.lists(st.lists(numbers, min_size=n, max_size=n), max_size=2)
)


def outcome(function):
    try:
        array = function()
    except Misfit:
        return None
    return array.dtype, array.shape, array.tolist()


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(nested | rectangles, st.sampled_from(list(DTYPES)), st.sampled_from([None, 1]))
def test_the_fast_reader_agrees_with_the_slow_one(value, datatype, indent):
    text = json.dumps(value, indent=indent).encode()
    slow = outcome(lambda: to_array(json_tensors.read_values(text, LIMITS), datatype))
    assert outcome(lambda: json_tensors.read_tensor(text, datatype, LIMITS)) == slow


@pytest.mark.parametrize(
    ("text", "datatype"),
    [
        ("[1e39]", "FP32"),
        ("[1e400]", "FP64"),
        ("[65520]", "FP16"),
        ("[3.4e38]", "BF16"),
        ("[9223372036854775808]", "INT64"),
        ("[9007199254740993.5]", "INT64"),
        ("[1e-400]", "INT8"),
        ("[1e99999999999999999999]", "FP32"),
        ('["NaN"]', "INT32"),
        ("[1]", "BOOL"),
        ("[[1], 2]", "FP32"),
        ("[[], [1]]", "FP32"),
        ('["\\ud800"]', "STRING"),
        ('["AAAA"]', "BYTES"),
        ('[{"b64": "A"}]', "BYTES"),
    ],
)
def test_what_does_not_fit_is_refused(text, datatype):
    with pytest.raises(Misfit):
        json_tensors.read_tensor(text.encode(), datatype, LIMITS)


def test_bf16_rounds_to_the_nearest_value():
    # Just above a tie. Rounding to FP32 first would land on the tie, and then go down to 1.
    assert cast(np.array([1 + 2**-8 + 2**-40]), "BF16").tolist() == [1 + 2**-7]


@pytest.mark.parametrize(
    ("array", "datatype"),
    [([2.0**63], "INT64"), ([-1], "UINT64"), ([np.nan], "INT8"), ([True], "FP32"), ([1j], "FP64")],
)
def test_an_array_is_never_wrapped_or_truncated(array, datatype):
    with pytest.raises(Misfit):
        cast(np.array(array), datatype)


def test_bounds_round_as_values_do_and_exclude_non_finite_numbers():
    signature = Signature((TensorSpec("x", "FP32", (), max=0.1),))
    items = check_columns(signature, {"x": np.array([0.1, 0.11, np.nan, -np.inf])}, 4)
    assert list(items.errors) == [1, 2, 3]


def test_a_kept_error_does_not_hold_its_input():
    column = np.array([300])
    watched = weakref.ref(column)
    gc.disable()
    try:
        items = check_columns(Signature((TensorSpec("x", "UINT8", ()),)), {"x": column}, 1)
        del column
        assert (list(items.errors), watched()) == ([0], None)
    finally:
        gc.enable()
