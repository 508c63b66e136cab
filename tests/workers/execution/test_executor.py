import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline import InvalidInput, InvalidOutput, ModelError, Runtime, Translator
from batchline.core.data.checks import check_columns
from batchline.core.errors import Cancelled
from batchline.logs import JsonFormatter
from batchline.store.queue import messages
from tests.support.executors import executor_for, run, specs

PAIR = specs(x=("INT64", 2)), specs(y=("INT64", 2))
SCALAR = specs(x=("INT64",)), specs(y=("INT64",))
RAGGED = specs(x=("INT64", -1)), specs(y=("INT64", -1))


def double(inputs):
    if (inputs["x"] == 13).any():
        raise ValueError(f"cannot take {inputs['x'].tolist()}")
    return {"y": inputs["x"] * 2}


def test_item_that_makes_the_model_raise_fails_alone_and_quotes_no_neighbour():
    executor = executor_for(double, *PAIR)
    first, bad, last = run(executor, {"x": [777, 2]}, {"x": [13, 0]}, {"x": [3, 888]})
    assert (first, last) == ({"y": [1554, 4]}, {"y": [6, 1776]})
    assert isinstance(bad, ModelError)
    assert bad.message == "ValueError: cannot take [[13, 0]]"
    assert bad.__traceback__ is None


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class OwnError(InvalidInput):
    code = "own"

    def __init__(self, low, high, why):
        super().__init__(f"{why}: {low} to {high}")


@pytest.mark.parametrize(
    ("raised", "code", "said"),
    [
        (InvalidInput(KeyError(3), 5), "invalid_input", "5: 3"),
        (InvalidInput("half \ud800", "x\udfff"), "invalid_input", "x?: half ?"),
        (InvalidInput("a" * 10**7), "invalid_input", "a" * 1000),
        (InvalidInput(Unprintable()), "invalid_input", "<Unprintable that cannot be shown>"),
        (OwnError(1, 2, "outside"), "invalid_input", "outside: 1 to 2"),
        (Unprintable(), "model_error", "Unprintable: <Unprintable that cannot be shown>"),
        (ValueError("a" * 10**7), "model_error", "ValueError: " + "a" * 988),
        (Cancelled("by the model"), "model_error", "Cancelled: by the model"),
    ],
    ids=range(8),
)
def test_whatever_a_model_raises_is_a_small_error_that_can_be_sent(raised, code, said, caplog):
    def fail(inputs):
        raise raised

    (error,) = run(executor_for(fail, *SCALAR), {"x": 1})
    sent = messages.encode_outcomes([messages.failed("request", [0], error)])
    received = messages.decode_outcomes(sent).outcomes[0].failure()
    assert (received.code, str(received)) == (code, said)
    assert sum(len(JsonFormatter().format(record)) for record in caplog.records) < 10_000


def test_stacked_items_take_one_call_and_stay_one_block():
    executor = executor_for(double, *PAIR)
    columns = {"x": np.arange(100, 228).reshape(64, 2)}
    done = executor.run(check_columns(executor.version.signature, columns, 64).blocks)
    assert executor.runtime.calls == [{"x": (64, 2)}]
    assert [len(block) for block in done.blocks] == [64]
    assert (executor.max_items, executor.batches_a_claim) == (64, 1)


def test_no_call_holds_more_than_max_items():
    executor = executor_for(double, *SCALAR, batching={"max_items": 2})
    assert run(executor, *({"x": n} for n in range(5))) == [{"y": 2 * n} for n in range(5)]
    assert executor.runtime.calls == [{"x": (2,)}, {"x": (2,)}, {"x": (1,)}]


@pytest.mark.parametrize("batchifier", ["stack", "pad"])
def test_one_row_too_many_is_never_paired_by_guessing(batchifier):
    def extra_row(inputs):
        x = inputs["x"]
        return {"y": np.concatenate([x[:1], x]) if (x == 9).any() else x}

    executor = executor_for(extra_row, *RAGGED, batchifier=batchifier)
    first, bad, last = run(executor, {"x": [1]}, {"x": [9]}, {"x": [2]})
    assert (first, last) == ({"y": [1]}, {"y": [2]})
    assert isinstance(bad, InvalidOutput)
    assert str(bad) == "y: the model returned 2 rows for 1 items"


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (np.zeros(1), "expected a dict of outputs, got ndarray"),
        ({}, "y: expected INT64 of shape [], got nothing"),
        ({"y": 3}, "y: the model returned 0 rows for 1 items"),
        ({"y": [[1, 2]]}, "y: expected shape [], got [2]"),
    ],
)
def test_malformed_outputs_say_what_is_wrong(returned, message):
    (error,) = run(executor_for(lambda inputs: returned, *SCALAR), {"x": 1})
    assert isinstance(error, InvalidOutput)
    assert str(error) == message


def test_only_items_with_equal_parameters_share_a_call():
    class Scaled(Runtime):
        seen = []

        def predict(self, inputs, parameters):
            self.seen.append((len(inputs["x"]), dict(parameters)))
            return {"y": inputs["x"] * parameters.pop("by", 1)}

    signature = {"inputs": SCALAR[0], "outputs": SCALAR[1], "any_parameters": True}
    executor = executor_for(Scaled(), *SCALAR, signature=signature)
    results = run(executor, *[{"x": 5}] * 4, parameters=[{"by": 2}, {}, {"by": 3}, {"by": 2}])
    assert results == [{"y": 10}, {"y": 5}, {"y": 15}, {"y": 10}]
    assert Scaled.seen == [(2, {"by": 2}), (1, {}), (1, {"by": 3})]


def test_only_a_text_translator_takes_a_parameter_for_a_question():
    signature = {"inputs": SCALAR[0], "outputs": SCALAR[1], "any_parameters": True}
    executor = executor_for(double, *SCALAR, own=Translator({}), signature=signature)
    assert run(executor, {"x": 5}, parameters=[{"_question": "info"}]) == [{"y": 10}]


def test_output_that_does_not_fit_its_datatype_fails_alone():
    executor = executor_for(
        lambda inputs: {"y": inputs["x"].astype(int) + 2}, specs(x=("UINT8",)), specs(y=("UINT8",))
    )
    good, bad = run(executor, {"x": 253}, {"x": 255})
    assert good == {"y": 255}
    assert str(bad) == "y: 257 is outside the range of UINT8, 0 to 255"


@pytest.mark.parametrize("batchifier", ["stack", "pad", "none"])
def test_ragged_items_are_unchanged_by_each_other(batchifier):
    executor = executor_for(double, *RAGGED, batchifier=batchifier)
    results = run(executor, {"x": [1, 2]}, {"x": [3]}, {"x": [4, 5, 6]}, {"x": []})
    assert results == [{"y": [2, 4]}, {"y": [6]}, {"y": [8, 10, 12]}, {"y": []}]


def test_outputs_may_be_empty_or_left_out():
    def boxes(inputs):
        counts = inputs["x"].tolist()
        return {"y": [np.ones((n, 4)) for n in counts], "z": [n or None for n in counts]}

    optional = {"name": "z", "datatype": "INT64", "shape": [], "optional": True}
    executor = executor_for(boxes, SCALAR[0], [*specs(y=("FP32", -1, 4)), optional])
    assert run(executor, {"x": 0}, {"x": 1}) == [{"y": []}, {"y": [[1, 1, 1, 1]], "z": 1}]


def test_model_may_overwrite_its_inputs_and_reuse_its_outputs():
    buffer = np.zeros(2, np.int64)

    def thrifty(inputs):
        x = inputs["x"]
        x *= 2
        if (x == 26).any():
            raise ValueError("no")
        buffer[: len(x)] = x
        return {"y": buffer[: len(x)]}

    executor = executor_for(thrifty, *SCALAR, batching={"max_items": 2})
    first, bad, *rest = run(executor, *({"x": n} for n in (1, 13, 2, 3)))
    assert [first, *rest] == [{"y": 2}, {"y": 4}, {"y": 6}]
    assert isinstance(bad, ModelError)


class Careless(Translator):
    """Fills one buffer for every item, and fails on 5 before the model and on 6 after it."""

    def __init__(self):
        self.before, self.after = np.zeros(8, np.int64), np.zeros(8, np.int64)

    def preprocess(self, item):
        x = item.inputs["x"]
        if 5 in x:
            raise InvalidInput("not 5", "x")
        self.before[: len(x)] = x
        return {"x": self.before[: len(x)]}

    def postprocess(self, item, outputs):
        if 6 in item.inputs["x"]:
            raise KeyError(6)
        self.after[: len(outputs["y"])] = outputs["y"]
        return {"y": self.after[: len(outputs["y"])]}


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.lists(st.integers(0, 14), max_size=6), min_size=1, max_size=14),
    batchifier=st.sampled_from(["stack", "pad"]),
    device=st.sampled_from(["cpu", "cuda:0"]),
    max_items=st.integers(1, 8),
    translated=st.booleans(),
)
def test_result_does_not_depend_on_batch_mates(rows, batchifier, device, max_items, translated):
    executor = executor_for(
        lambda inputs: {"y": double(inputs)["y"].cumsum(1) - inputs["x"].max(1, keepdims=True)},
        *RAGGED,
        own=Careless() if translated else None,
        device=device,
        batchifier=batchifier,
        batching={"max_items": max_items},
    )
    items = [{"x": row} for row in rows]
    alone = [run(executor, item)[0] for item in items]
    assert repr(run(executor, *items)) == repr(alone)
    assert all(call["x"][0] <= max_items for call in executor.runtime.calls)


def test_on_a_gpu_the_next_batch_is_prepared_while_this_one_runs():
    started, staged = threading.Event(), threading.Event()

    class Waiting(Translator):
        def preprocess(self, item):
            assert item.inputs["x"] < 2 or started.wait(30)
            return item.inputs

    class Model(Runtime):
        threads = set()

        def stage(self, inputs):
            staged.set()
            return inputs

        def predict(self, inputs):
            started.set()
            assert staged.wait(30)
            self.threads.add(threading.current_thread())
            return {"y": inputs["x"] + 1}

    executor = executor_for(
        Model(), *SCALAR, own=Waiting(None), device="cuda:0", batching={"max_items": 2}
    )
    assert executor.max_items * executor.batches_a_claim == 8
    assert run(executor, *({"x": n} for n in range(8))) == [{"y": n + 1} for n in range(8)]
    assert Model.threads == {threading.current_thread()}
