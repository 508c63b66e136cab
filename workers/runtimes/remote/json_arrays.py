"""Writes arrays as the JSON that other servers read."""

import json
from typing import Any

import numpy as np
import orjson

from batchline.codecs.tensors import json_tensors
from batchline.core.data.tensors import FLOATS, Array, datatype_of


def json_value(array: Array) -> Any:
    """Return an array as a value for `json_tensors.encode`.

    NaN and Infinity are written bare, since other servers do not read them as strings.
    """
    datatype = datatype_of(array)
    if datatype in ("FP16", "BF16"):
        # The other side parses a wider float first, so the fewest digits may round elsewhere.
        array = array.astype(np.float64)
    if datatype in FLOATS and not np.isfinite(array).all():
        return orjson.Fragment(json.dumps(array.tolist()))
    return json_tensors.writable(array)
