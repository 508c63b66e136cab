"""The values of each datatype that a careless conversion changes."""

import ml_dtypes
import numpy as np

from batchline.core.data.tensors import DTYPES, FLOATS, INTEGER_RANGES


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        return np.array([info.min, info.max, info.smallest_subnormal, 0.1, np.inf, np.nan], dtype)
    if datatype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[datatype]
        return np.array([low, high, high - 1, 1], dtype)
    others = {"BOOL": [True, False, True], "STRING": ["", "é😀"], "BYTES": [b"", b"\xff\0", b"a"]}
    others["DATETIME"] = ["NaT", "0001-01-01", "9999-12-31T23:59:59.999999999-09:30"]
    return np.array(others[datatype], dtype)


def assert_same(expected, got):
    assert isinstance(got, dict), got
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert (got[name].dtype, repr(got[name].tolist())) == (array.dtype, repr(array.tolist()))
