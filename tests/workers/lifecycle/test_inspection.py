import json
import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from onnx import helper

from batchline.core.config.version_config import Example
from batchline.core.errors import BatchlineError, Cancelled
from tests.support.inspected import inspected, loaded, pending
from tests.support.models import (
    config,
    edge,
    onnx_graph,
    python_model,
    save_onnx,
    scale_onnx,
    tensor,
)
from workers.lifecycle.examples import INFERRED_INPUTS
from workers.lifecycle.inspection.process import inspect_version, retest_version

HOLD = (
    "(path.parent / 'pid').write_text(f'{os.getpid()} '); import re; re.match('(a+)+b', 'a' * 99)"
)


@pytest.mark.parametrize(
    "predict",
    [
        'return {"y": x - x.mean()}',
        'return {"y": x / x.max()}',
        'return {"y": np.sort(x, 0)}',
        'return {"y": np.cumsum(x, 0)}',
        'return {"y": x[::-1]}',
        'return {"y": x[:1]}',
        'return {"y": x.reshape(1)}',
    ],
)
@pytest.mark.parametrize("examples", [[], [{"inputs": {"x": 5}}]])
def test_rows_that_affect_each_other_run_alone(tmp_path, predict, examples):
    version = loaded(python_model(tmp_path, predict), config(examples=examples))
    assert version.inspection.runs_alone
    assert version.run({"x": 1}, {"x": 3}) == version.run({"x": 1}) + version.run({"x": 3})


def test_padding_that_reaches_the_result_runs_alone(tmp_path):
    signature = {"inputs": [tensor("x", shape=[-1])], "outputs": [tensor("y")]}
    padded = {"signature": signature, "batchifier": "pad"}
    mean = loaded(python_model(tmp_path / "a", 'return {"y": x.mean(1)}'), padded)
    total = loaded(python_model(tmp_path / "b", 'return {"y": x.sum(1)}'), padded)
    assert "affect each other" in mean.inspection.runs_alone
    assert (total.inspection.runs_alone, total.inspection.notes) == ("", ())


@pytest.mark.parametrize(
    "predict",
    ['return {"y": np.random.rand(len(x))}', 'self.n += 1; return {"y": np.full(len(x), self.n)}'],
)
def test_random_and_counting_models_still_batch(tmp_path, predict):
    inspection = loaded(python_model(tmp_path, predict, load="self.n = 0"), config()).inspection
    assert not inspection.runs_alone
    assert "changes with each call" in inspection.notes[0]


def test_noise_does_not_hide_rows_that_trade_places(tmp_path):
    predict = 'return {"y": np.sort(x) + np.random.rand(len(x)) / 1000}'
    assert (
        "affect each other"
        in loaded(python_model(tmp_path, predict), config()).inspection.runs_alone
    )


def test_an_ordinary_model_is_tried_with_small_values_and_then_extreme_ones(tmp_path):
    predict = 'print(x.tolist(), file=self.log, flush=True); return {"y": x}'
    python_model(tmp_path / "m", predict, load="self.log = open(path.parent / 'calls', 'w')")
    inspection = loaded(tmp_path / "m", config("INT64")).inspection
    assert inspection.takes_dummy_inputs
    assert not inspection.runs_alone
    calls = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    assert calls == [[1], [2], [1, 2, 1, 1], [1000] * 3, [1, 1000, 1], [0] * 3, [1, 0, 1]]


@pytest.mark.parametrize("default", [1, 1.0])
def test_a_parameters_default_does_not_skip_the_test(tmp_path, default):
    python_model(tmp_path, 'return {"y": (x - x.mean()) * parameters["k"]}', parameters=True)
    given = config()
    given["signature"]["parameters"] = [{"name": "k", "type": "number", "default": default}]
    version = loaded(tmp_path, given)
    assert "affect each other" in version.inspection.runs_alone
    assert version.run({"x": 1}, {"x": 9}) == [{"y": 0}, {"y": 0}]


@pytest.mark.parametrize(
    ("predict", "kind"),
    [
        ("y = np.where(np.isnan(x), np.nanmean(x), x)", "missing"),
        ("y = np.where(np.isnan(x), np.nanmean(x), x); assert not np.isnan(y).any()", "missing"),
        ("y = np.where(np.isnan(x), np.roll(x, 1), x)", "missing"),
        ("y = np.where(x > 500, np.median(x), x)", "very high"),
        ("y = x + 1000 * (x < 0).any()", "very low"),
    ],
)
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_a_gap_or_an_outlier_that_is_filled_from_the_batch_runs_alone(tmp_path, predict, kind):
    python_model(tmp_path, f'{predict}; return {{"y": y}}')
    examples = [{"inputs": {"x": 3}}, {"inputs": {"x": 4}}]
    assert f"a value is {kind}" in loaded(tmp_path, config(examples=examples)).inspection.runs_alone


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_each_input_is_left_missing_where_the_model_refuses_all_missing(tmp_path):
    predict = 'assert all(inputs["town"]); return {"y": np.where(np.isnan(x), np.nanmean(x), x)}'
    signature = {"inputs": [tensor("town", "STRING"), tensor("x")], "outputs": [tensor("y")]}
    version = loaded(python_model(tmp_path, predict), {"signature": signature})
    assert "a value is missing" in version.inspection.runs_alone


def test_a_model_that_refuses_odd_values_still_batches(tmp_path):
    python_model(tmp_path, 'assert (x > 0).all() and (x < 10).all(); return {"y": x}')
    assert not loaded(tmp_path, config()).inspection.runs_alone


def test_a_model_that_exits_on_an_odd_value_batches_within_a_key(tmp_path):
    python_model(tmp_path, 'if x.max() > 100: os._exit(1)\nreturn {"y": x}')
    version = inspected(tmp_path, config()).version
    assert (version.max_items, version.mixes_keys) == (64, False)


@pytest.mark.parametrize(
    ("source", "across_keys", "mixes"),
    [
        (scale_onnx, None, True),
        (scale_onnx, False, False),
        (python_model, None, False),
        (python_model, True, True),
    ],
)
def test_keys_share_a_batch_unless_it_runs_its_owners_code(tmp_path, source, across_keys, mixes):
    version = loaded(
        source(tmp_path), config(batching={"across_keys": across_keys, "max_items": 64})
    ).version
    assert (version.max_items, version.mixes_keys) == (64, mixes)


@pytest.mark.parametrize(
    ("axis", "batchifier", "in_doubt"),
    [
        ("time", None, True),
        ("time", "stack", False),
        ("time", "none", False),
        ("Batch", None, False),
    ],
)
def test_a_graph_whose_rows_affect_each_other_is_not_assumed_to_batch(
    tmp_path, axis, batchifier, in_doubt
):
    nodes = [helper.make_node("CumSum", ["x", "axis"], ["y"])]
    edges = [edge("x", shape=[axis, 1])], [edge("y", shape=[axis, 1])]
    file = save_onnx(tmp_path, onnx_graph(nodes, *edges, {"axis": np.int64(0)}))
    version = loaded(file, {"batchifier": batchifier}).version
    assert (version.max_items, version.axis_in_doubt) == (1, in_doubt)


def test_a_later_test_can_put_the_first_axis_in_doubt(tmp_path):
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["rows"]),
        helper.make_node("CumSum", ["rows", "axis"], ["y"]),
    ]
    edges = [edge("x", "INT64", ["time"])], [edge("y", shape=["time"])]
    constants = {"axis": np.int64(0), "table": np.float32([5])}
    file = save_onnx(tmp_path, onnx_graph(nodes, *edges, constants))
    inputs = [{"name": "x", "datatype": "INT64", "shape": [], "min": -1}]
    version = loaded(file, {"signature": {"inputs": inputs}}).version
    assert version.inspection.untested_with
    assert not version.axis_in_doubt
    examples = (Example({"x": 0}), Example({"x": -1}))
    version = replace(version, config=replace(version.config, examples=examples))
    found = retest_version(version, tmp_path, "cpu", lambda: True)
    assert replace(version, inspection=found).axis_in_doubt


@pytest.mark.parametrize(
    ("other", "value", "neighbours"),
    [
        ({"datatype": "FP32", "optional": True}, 1, "x"),
        ({"datatype": "STRING"}, "a", 'x[inputs["w"] == "a"]'),
    ],
)
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_a_fill_from_the_batch_is_found_beside_other_inputs(tmp_path, other, value, neighbours):
    python_model(tmp_path, f'return {{"y": np.where(np.isnan(x), np.nanmean({neighbours}), x)}}')
    given = config(examples=[{"inputs": {"x": x, "w": value}} for x in (3, 4)])
    given["signature"]["inputs"].append({"name": "w", "shape": [], **other})
    assert "when a value is missing" in loaded(tmp_path, given).inspection.runs_alone


def test_a_later_test_that_fails_is_recorded(tmp_path):
    version = loaded(python_model(tmp_path), config()).version
    python_model(tmp_path, load='raise batchline.InvalidInput("no licence")')
    found = retest_version(version, tmp_path, "cpu", lambda: True)
    assert "no licence" in found.runs_alone
    assert found.untested_with


def test_a_model_that_rejects_dummy_inputs_runs_alone_and_does_not_fail(tmp_path):
    python_model(tmp_path, 'assert x.min() > 100, "too small"; return {"y": np.sort(x)}')
    version = loaded(tmp_path, config())
    assert re.search("untested.*too small", version.inspection.runs_alone)
    assert version.run({"x": 300}, {"x": 200}) == [{"y": 300}, {"y": 200}]


@pytest.mark.parametrize("fault", ["os._exit(1)", "time.sleep(600)"])
def test_exit_or_hang_on_a_dummy_input_does_not_fail_the_version_or_its_later_loads(
    tmp_path, fault
):
    python_model(tmp_path, f'if x.min() < 100: {fault}\nreturn {{"y": x}}')
    version = inspected(tmp_path, config(batching={"run_timeout_ms": 300}))
    assert "exited or hung on a dummy input" in version.inspection.runs_alone
    assert version.run({"x": 200})[0]["y"] == 200


@pytest.mark.parametrize("result", ['inputs["end"] - x', '(inputs["end"] - x).tolist()'])
def test_inferred_numbers_keep_their_precision(tmp_path, result):
    item = {"x": 1700000000.5, "end": 1700000030.5}
    python_model(tmp_path, f'return {{"y": {result}}}')
    version = loaded(tmp_path, {"examples": [{"inputs": item}]})
    assert version.run(item, {"x": 0, "end": 1700000030.5}) == [{"y": 30}, {"y": 1700000030.5}]


def inferred_as_fp32(folder, predict):
    examples = [{"inputs": {"x": 1700000030.5}}]
    stored = loaded(python_model(folder, predict), config(examples=examples))
    inspection = replace(stored.inspection, notes=(INFERRED_INPUTS,))
    stored.version = replace(stored.version, inspection=inspection)
    return stored


def test_a_stored_version_whose_inferred_input_changes_its_answer_does_not_load(tmp_path):
    with pytest.raises(BatchlineError, match=r"'x' was inferred as FP32.*register the model again"):
        inferred_as_fp32(tmp_path, 'return {"y": x - 1700000000}').executor()


@pytest.mark.parametrize("first", ["pass", "assert x.dtype == np.float32"])
def test_a_stored_version_whose_rounded_input_does_no_harm_serves(tmp_path, first):
    stored = inferred_as_fp32(tmp_path, f'{first}; return {{"y": x / 2}}')
    assert stored.run({"x": 3}) == [{"y": 1.5}]


def test_a_model_that_takes_only_fp32_gets_it_unless_that_rounds_the_example(tmp_path):
    python_model(tmp_path, 'assert x.dtype == np.float32; return {"y": x}')
    version = loaded(tmp_path, {"examples": [{"inputs": {"x": 0.1}}]})
    assert version.config.signature.inputs[0].datatype == "FP32"
    with pytest.raises(BatchlineError, match="FP32 would round the example's 'x'"):
        loaded(tmp_path, {"examples": [{"inputs": {"x": 1700000000.5}}]})


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"outputs": {"y": [1, 2.1]}}, r"examples\[1\].outputs.y: expected 2.1 at \[1\], got 2.0"),
        ({"outputs": {"y": [1, "NaN"]}}, "expected nan"),
        ({"outputs": {"y": [1, "Infinity"]}}, "expected inf"),
        ({"outputs": {"y": [1]}}, r"expected shape \[1\], got \[2\]"),
        ({"outputs": {"z": 1}}, "unknown output; expected y"),
        ({"inputs": {"x": "text"}}, r"examples\[1\].inputs.x: expected FP32"),
        ({"inputs": {"x": []}}, r"examples\[1\]: the example failed: IndexError"),
    ],
)
def test_example_that_does_not_hold_fails_the_version(tmp_path, example, message):
    good = {"inputs": {"x": [1, 2]}, "outputs": {"y": [1, 2.005]}, "tolerance": 0.01}
    python_model(tmp_path, 'x[0, 0]; return {"y": x}')
    with pytest.raises(BatchlineError, match=message):
        loaded(tmp_path, config(shape=[-1], examples=[good, good | example]))


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ("print('no licence'); os._exit(7)", "exited with status 7.*no licence"),
        ("os.kill(os.getpid(), 9)", "signal 9.*memory"),
        ("raise ValueError('bad \\udc80 weights')", "model.py, line 11.*ValueError: bad . weights"),
    ],
)
def test_death_while_loading_fails_with_the_reason(tmp_path, load, message):
    with pytest.raises(BatchlineError, match=message):
        inspected(python_model(tmp_path, load=load), config())


def test_hang_while_loading_names_the_limit(tmp_path):
    with pytest.raises(BatchlineError, match=r"300 ms.*load_timeout_ms"):
        inspected(python_model(tmp_path, load=HOLD), config(batching={"load_timeout_ms": 300}))


def test_the_subprocess_starts_light_and_the_model_may_print(tmp_path):
    load = """
        import sys
        assert not {"django", "celery", "redis", "onnxruntime"} & set(sys.modules)
        os.write(1, b'{"type": "Refusal"}\\n\\xff' * 20000)
        print("x" * 200000, file=sys.stderr)
    """
    assert inspected(python_model(tmp_path, load=load), config()).config.runtime == "python"


def test_stopping_an_inspection_ends_its_process(tmp_path):
    folder = python_model(tmp_path / "model", load=HOLD)
    with pytest.raises(Cancelled):
        inspect_version(pending(config()), folder, "cpu", lambda: not _pid(tmp_path))
    assert _ends(_pid(tmp_path))


def test_the_subprocess_dies_with_its_parent(tmp_path):
    folder = python_model(tmp_path / "model", load=HOLD)
    code = (
        "import pathlib, sys; from tests.support import inspected, models;"
        "inspected.inspected(pathlib.Path(sys.argv[1]), models.config())"
    )
    with subprocess.Popen([sys.executable, "-c", code, folder]) as parent:
        while not _pid(tmp_path) and parent.poll() is None:
            time.sleep(0.05)
        parent.kill()
    assert _ends(_pid(tmp_path))


def _pid(folder):
    text = (folder / "pid").read_text() if (folder / "pid").exists() else ""
    return int(text) if text.endswith(" ") else None


def _ends(pid):
    assert pid
    deadline = time.monotonic() + 30
    try:
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    return True
