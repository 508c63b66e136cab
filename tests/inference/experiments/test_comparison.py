"""The arithmetic of a comparison, from samples to what the API gives, on a real Redis."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from batchline.core.config.version_config import parse_config
from batchline.core.data.generation import generating_signature
from batchline.core.data.items import Items, single
from batchline.core.data.tensors import DTYPES
from batchline.core.errors import ModelError
from batchline.core.releases.comparison import Evidence, Sample, label_output
from batchline.store.telemetry.experiment_counts import Pair, add_evidence
from registry.releases import evidence
from tests.support.models import tensor
from tests.support.processes import wait_until


def signature(*outputs):
    return parse_config({"signature": {"outputs": list(outputs)}}).signature


class Shadowed:
    def __init__(self, client, *outputs):
        self.client, self.signature, self.requests = client, signature(*outputs), 0
        inspection = SimpleNamespace(caller_signature=self.signature)
        self.pair = [
            SimpleNamespace(
                uid=uid, number=n, model=SimpleNamespace(name="m"), inspection=inspection
            )
            for n, uid in enumerate("ab", 1)
        ]

    def add(self, *pairs, keep_ms=0, seconds=(0.01, 0.1), x=None):
        """One process's report. Each pair is the two results of one item."""
        samples = []
        for old, new in pairs:
            self.requests += 1
            inputs = [single(0, {"x": np.array(self.requests) if x is None else x})]
            old, new = self._results(old), self._results(new)
            samples.append(Sample(f"r{self.requests}", inputs, old, seconds[0], new, seconds[1]))
        add_evidence(self.client, Pair("a", "b"), Evidence(self.signature, samples), keep_ms)
        return self.read()

    def read(self):
        return json.loads(json.dumps(evidence.compare(*self.pair), allow_nan=False))

    def _results(self, values):
        if isinstance(values, Exception):
            return Items(1, [], {0: values})
        specs = zip(self.signature.outputs, values, strict=False)
        return Items(1, [single(0, {s.name: np.array(v, DTYPES[s.datatype]) for s, v in specs})])


def test_reports_of_several_processes_add_up(redis_client):
    shadowed = Shadowed(redis_client, tensor("y", shape=[2]))
    shadowed.add(([[1, 0]], [[1, 0]]), ([[9, 0]], [[1, 0]]))
    found = shadowed.add(
        ([[1, 0]], [[1, 2]]), ([[1, 0]], ModelError("no")), (ModelError("no"), ModelError("no"))
    )
    assert found["items"] == 5
    assert found["labels"] == {"output": "y", "items": 3, "agreement_percent": 200 / 3}
    assert found["outputs"] == [
        {"name": "y", "items": 3, "identical_percent": 100 / 3, "mean_difference": 5 / 3}
        | {"largest_difference": 8, "unmeasured": 0}
    ]
    assert [found[side]["error_percent"] for side in ("champion", "challenger")] == [20, 40]
    times = [found[side]["p95_ms"] for side in ("champion", "challenger")]
    assert times == pytest.approx([10, 100], rel=0.05)
    # Another label ranks above a larger difference.
    assert [(c["request_id"], c["label_differs"]) for c in found["differing"]] == [
        ("r3", True),
        ("r2", False),
    ]
    assert [(c["request_id"], c["error"]) for c in found["failing"]] == [("r4", "model_error: no")]


@pytest.mark.parametrize(
    ("datatype", "old", "new", "identical", "largest", "unmeasured"),
    [
        ("FP32", [math.nan, math.inf], [math.nan, math.inf], 100, 0, 0),
        ("FP32", [1, 2], [1, math.nan], 0, None, 1),
        ("FP64", [1e308], [-1e308], 0, None, 1),
        ("FP32", [1, 2], [1], 0, None, 1),
        ("FP32", [], [], 100, 0, 0),
        ("BF16", [1, 2], [1, 4], 0, 2, 0),
        ("UINT8", [0], [255], 0, 255, 0),
        ("INT64", [2**60], [2**60 + 1], 0, 1, 0),
        ("BOOL", [True], [False], 0, 1, 0),
        ("STRING", ["a", "b"], ["a", "c"], 0, None, 0),
        ("BYTES", [b"\xff"], [b"\xff"], 100, None, 0),
    ],
)
def test_every_datatype_is_compared(
    redis_client, datatype, old, new, identical, largest, unmeasured
):
    found = Shadowed(redis_client, tensor("y", datatype, [-1])).add(([old], [new]))
    (y,) = found["outputs"]
    figures = y["identical_percent"], y["largest_difference"], y["unmeasured"]
    assert figures == (identical, largest, unmeasured)
    assert len(found["differing"]) == (not identical)


def test_only_the_first_of_ranked_labels_is_the_label(redis_client):
    shadowed = Shadowed(redis_client, tensor("scores", shape=[2]), tensor("labels", "STRING", [-1]))
    old = [[0.9, 0.1], ["cat", "dog"]]
    found = shadowed.add((old, [[0.9, 0.1], ["cat", "fox"]]), (old, [[0.9, 0.1]]))
    assert found["labels"] == {"output": "labels", "items": 2, "agreement_percent": 50}


def test_items_with_another_label_rank_by_their_numbers(redis_client):
    shadowed = Shadowed(redis_client, tensor("label", "STRING"), tensor("score"))
    found = shadowed.add(*[(["cat", 0], ["dog", score]) for score in (2, 3, 1)])
    assert [case["largest_difference"] for case in found["differing"]] == [3, 2, 1]


def test_embeddings_and_regressions_have_no_label():
    outputs = tensor("embedding", shape=[8]), tensor("tokens", "INT32", optional=True), tensor("y")
    assert label_output(signature(*outputs)) is None


def test_inputs_are_kept_only_on_request_and_only_for_listed_items(redis_client):
    shadowed = Shadowed(redis_client, tensor("y"))
    assert shadowed.add(([0], [0.5]))["differing"][0]["item"] is None
    assert not redis_client.keys("*inputs*")
    for start in (1, 31):
        found = shadowed.add(*[([0], [y]) for y in range(start, start + 30)], keep_ms=60_000)
    assert [case["item"]["inputs"]["x"] for case in found["differing"]] == list(range(61, 41, -1))
    assert len(redis_client.keys("*inputs*")) == 20
    assert all(redis_client.pttl(key) > 0 for key in redis_client.scan_iter())
    evidence.forget(*shadowed.pair)
    assert not redis_client.keys()


def test_kept_inputs_expire_and_large_ones_are_not_kept(redis_client):
    shadowed = Shadowed(redis_client, tensor("y"))
    found = shadowed.add(([0], [1]), keep_ms=60_000, x=np.array(b"." * 300_000, object))
    assert found["differing"][0]["item"] is None
    shadowed.add(([0], [2]), keep_ms=50)
    wait_until(lambda: not redis_client.keys("*inputs*"), "the inputs to expire")
    assert [case["item"] for case in shadowed.read()["differing"]] == [None, None]


@pytest.mark.parametrize(("arguments", "differing"), [("{}", 0), ("[]", 1)])
def test_generations_do_not_differ_by_their_cache_or_their_calls_ids(arguments, differing):
    def answer(cached, *call):
        outputs = {"cached_tokens": np.array(cached), "tool_calls": np.array([call], object)}
        return Items(1, [single(0, outputs)])

    old, new = answer(16, "a", "f", "{}"), answer(32, "b", "f", arguments)
    sample = Sample("r", [single(0, {"prompt": np.array("a", object)})], old, 0.1, new, 0.1)
    assert len(Evidence(generating_signature(True), [sample]).candidates["differing"]) == differing
