import sys

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from tests.support import models
from tests.support.inspected import loaded, pending
from tests.workers.runtimes.frames import pickled
from workers.lifecycle.inspection import steps, table_models
from workers.runtimes.onnx.runtime import OnnxRuntime
from workers.runtimes.tabular.sklearn import SklearnRuntime


@pytest.fixture
def limits(tmp_path):
    file = pickled(Ridge().fit(np.eye(3), [1, 2, 3]), tmp_path)

    def register(**batching):
        # A config travels as plain data, from the client and into the database.
        config = loaded(file, to_data(parse_config({"batching": batching}))).config
        return config.batching.max_items, config.batching.max_queued_items

    return register


def test_a_table_model_gets_thousands_of_rows_a_batch_unless_its_config_says(limits):
    assert limits() == (4096, 65_536)
    assert limits(max_items=64) == (64, 10_000)
    assert limits(max_queued_items=10_000) == (4096, 10_000)


def slowed(monkeypatch, runtime, seconds_a_row):
    class Clock:
        now = 0.0
        monotonic = process_time = staticmethod(lambda: Clock.now)

    def slowly(runtime, inputs, predict=runtime.predict):
        Clock.now += seconds_a_row * len(inputs["x"])
        return predict(runtime, inputs)

    monkeypatch.setattr(table_models, "time", Clock)
    monkeypatch.setattr(runtime, "predict", slowly)


@pytest.mark.parametrize(("seconds_a_row", "expected"), [(0.001, 256), (1, 64)])
def test_a_slow_table_model_gets_what_it_runs_briefly(limits, monkeypatch, seconds_a_row, expected):
    slowed(monkeypatch, SklearnRuntime, seconds_a_row)
    assert limits() == (expected, 10_000)


@pytest.mark.parametrize(
    ("seconds_a_row", "width", "expected"),
    [(0, 4, 4096), (1e-6, 4, 1024), (1e-4, 4, 64), (0, 1024, 256)],
)
def test_an_onnx_model_gets_a_batch_that_is_quick_and_small(
    tmp_path, monkeypatch, seconds_a_row, width, expected
):
    slowed(monkeypatch, OnnxRuntime, seconds_a_row)
    assert loaded(models.scale_onnx(tmp_path, shape=[width])).version.max_items == expected


def test_an_onnx_model_that_exits_on_a_dummy_input_is_still_registered(tmp_path, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "predict", lambda *_: sys.exit(1))
    reports = []
    steps.inspect(pending(), models.scale_onnx(tmp_path, shape=[4]).parent, "cpu", reports.append)
    *_, outcome = [report for report in reports if hasattr(report, "inspection")]
    assert "exited or hung on a dummy input" in outcome.inspection.runs_alone
