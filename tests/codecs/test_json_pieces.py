"""Long JSON tensors are read and written without an object for each element, to the same values."""

import json
import tracemalloc

import numpy as np
import pytest

from batchline.codecs.native import json_body
from batchline.codecs.tensors import json_tensors
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, Misfit


def sample(datatype, shape):
    values = np.random.default_rng(0).normal(size=shape)
    return values > 0 if datatype == "BOOL" else (values * 1000).astype(DTYPES[datatype])


@pytest.mark.parametrize("datatype", ["FP32", "FP64", "INT64", "BOOL"])
@pytest.mark.parametrize(("shape", "indent"), [((300_000,), None), ((50, 1000, 3), 1)])
def test_a_long_tensor_reads_as_it_was_written(datatype, shape, indent):
    array = sample(datatype, shape)
    text = json.dumps(array.tolist(), indent=indent).encode()
    read = json_tensors.read_tensor(text, datatype, Limits())
    assert read.dtype == array.dtype
    assert np.array_equal(read, array)


def test_non_finite_numbers_among_many_go_and_come_back():
    array = sample("FP32", (3, 50_000))
    array[0, 0], array[1, 7], array[2, -1] = np.nan, np.inf, -np.inf
    text = json_tensors.encode(json_tensors.writable(array))
    rows = json.loads(text)
    assert [rows[0][0], rows[1][7], rows[2][-1]] == ["NaN", "Infinity", "-Infinity"]
    assert np.array_equal(json_tensors.read_tensor(text, "FP32", Limits()), array, equal_nan=True)


@pytest.mark.parametrize("last", [b"[1,2.5]", b"[1]", b"[1,true]", b"[1,300]", b'[1,"NaN"]'])
def test_a_misfit_at_the_end_of_a_long_tensor_is_found(last):
    with pytest.raises(Misfit):
        json_tensors.read_tensor(b"[%b%b]" % (b"[100,100]," * 110_000, last), "INT8", Limits())


def test_reading_takes_memory_near_the_texts_size():
    text = b"[%b[true]]" % (b"[true]," * 500_000)
    tracemalloc.start()
    try:
        assert json_tensors.read_tensor(text, "BOOL", Limits()).shape == (500_001, 1)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 40), (2000,)])
def test_a_rows_digits_do_not_depend_on_a_neighbour_that_is_not_finite(shape):
    array = np.full(shape, 0.1, np.float32)
    alone = json_tensors.encode(json_tensors.writable(array)[0])
    array[1] = np.nan
    assert json_tensors.encode(json_tensors.writable(array)[0]) == alone


@pytest.mark.parametrize("count", [1, 2])
def test_a_plain_text_is_not_bytes_however_many_items_there_are(count):
    body = json.dumps({"items": [{"inputs": {"x": "aGk="}}] * count}).encode()
    signature = Signature((TensorSpec("x", "BYTES", ()),))
    assert len(json_body.read_request(body, Limits()).check(signature, Limits()).errors) == count
