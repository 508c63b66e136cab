"""A small or repetitive body cannot make the native codec hold much more than it."""

import json
import tracemalloc

import pytest

from batchline.codecs.native import json_body
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BatchlineError

SIGNATURE = Signature(
    (TensorSpec("text", "STRING", ()), TensorSpec("image", "FP32", (3, 224, 224), default=0)),
    any_parameters=True,
)
ITEM = {"inputs": {"text": "a"}}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"items": [ITEM] * 1000}, "tensor elements"),
        ({"items": [0] * 3_000_000}, r"items\[0\]"),
        ({"items": [ITEM], "outputs": ["y"] * 2_200_000}, "strings and keys"),
        (
            {"items": [ITEM | {"parameters": {"b": 1}}] * 1000, "parameters": {"a": "a" * 60_000}},
            "1000 items each lay their own",
        ),
    ],
    ids=["defaults", "items", "outputs", "parameters"],
)
def test_it_is_refused_before_it_is_allocated(body, said):
    text = json.dumps(body).encode()
    tracemalloc.start()
    try:
        with pytest.raises(BatchlineError, match=said):
            json_body.read_request(text, Limits()).check(SIGNATURE, Limits())
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
