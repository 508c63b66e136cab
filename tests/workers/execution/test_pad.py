import numpy as np
import pytest

from batchline import InvalidOutput, ModelError
from batchline.core.errors import InvalidConfig
from tests.support.executors import executor_for, run, specs


def pad(**options):
    return {"name": "pad", "options": options}


def test_mask_is_made_for_the_model_and_hidden_from_callers():
    seen = []

    def model(inputs):
        seen.append({name: array.tolist() for name, array in inputs.items()})
        return {"total": (inputs["x"] * inputs["mask"]).sum(1), "same": inputs["x"]}

    executor = executor_for(
        model,
        specs(x=("INT64", -1), mask=("BOOL", -1)),
        specs(total=("INT64",), same=("INT64", -1)),
        batchifier=pad(mask="mask", values={"x": -7}),
    )
    assert [spec.name for spec in executor.version.signature.inputs] == ["x"]
    assert run(executor, {"x": [1, 2, 3]}, {"x": [4]}) == [
        {"total": 6, "same": [1, 2, 3]},
        {"total": 4, "same": [4]},
    ]
    assert seen == [{"x": [[4, -7, -7], [1, 2, 3]], "mask": [[True, False, False], [True] * 3]}]


def test_one_long_item_does_not_pad_63_short_ones():
    executor = executor_for(
        lambda inputs: {"y": inputs["x"]},
        specs(x=("INT64", -1)),
        specs(y=("INT64", -1)),
        batchifier="pad",
    )
    lengths = [10] * 30 + [500] + [11] * 33
    results = run(executor, *({"x": [n] * length} for n, length in enumerate(lengths)))
    assert results == [{"y": [n] * length} for n, length in enumerate(lengths)]
    assert executor.runtime.calls == [{"x": (63, 11)}, {"x": (1, 500)}]


def test_two_axes_are_padded_masked_and_trimmed():
    executor = executor_for(
        lambda inputs: {"y": inputs["x"][:, 0], "area": inputs["mask"].sum((1, 2))},
        specs(x=("FP32", 1, -1, -1), mask=("INT64", -1, -1)),
        specs(y=("FP32", -1, -1), area=("INT64",)),
        batchifier=pad(mask="mask"),
    )
    assert run(executor, {"x": [[[1, 2, 3], [4, 5, 6]]]}, {"x": [[[7, 8]]]}) == [
        {"y": [[1, 2, 3], [4, 5, 6]], "area": 6},
        {"y": [[7, 8]], "area": 2},
    ]
    assert executor.runtime.calls == [{"x": (2, 1, 2, 3), "mask": (2, 2, 3)}]


def test_text_is_padded_and_lists_are_trimmed():
    executor = executor_for(
        lambda inputs: {"y": [[2**60 + len(word) for word in row] for row in inputs["x"]]},
        specs(x=("STRING", -1)),
        specs(y=("INT64", -1)),
        batchifier="pad",
    )
    results = run(executor, {"x": ["a", "bcd"]}, {"x": ["ef"]})
    assert results == [{"y": [2**60 + 1, 2**60 + 3]}, {"y": [2**60 + 2]}]


def test_output_of_another_length_is_never_cut_by_guessing():
    arguments = (
        lambda inputs: {"y": np.ones((len(inputs["x"]), 5))},
        specs(x=("INT64", -1)),
        specs(y=("FP32", -1)),
    )
    errors = run(executor_for(*arguments, batchifier="pad"), {"x": [1]}, {"x": [1, 2]})
    assert all(isinstance(e, InvalidOutput) and "options.trim" in e.message for e in errors)
    kept = run(executor_for(*arguments, batchifier=pad(trim=[])), {"x": [1]}, {"x": [1, 2]})
    assert kept == [{"y": [1] * 5}] * 2


def test_padding_does_not_mend_an_item_that_fails_alone():
    executor = executor_for(
        lambda inputs: {"y": (inputs["x"] * inputs["mask"]).sum(1)},
        specs(x=("INT64", -1), mask=("INT64", -1)),
        specs(y=("INT64",)),
        batchifier="pad",
    )
    bad, good = run(executor, {"x": [1, 2, 3], "mask": [1, 1]}, {"x": [1] * 4, "mask": [1] * 4})
    assert isinstance(bad, ModelError)
    assert good == {"y": 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "nope"}, "batchifier.options.mask: expected x, n, got 'nope'"),
        ({"mask": "n"}, "mask: expected numbers of shape [-1], got INT64 of shape []"),
        ({"mask": "x"}, "no input has an axis of any length"),
        ({"values": {"x": 256}}, "outside the range of UINT8"),
        ({"values": {"x": [1, 2]}}, "x needs one UINT8 value"),
        ({"trim": ["z"]}, "batchifier.options.trim: expected y, got 'z'"),
        ({"length_of": "n"}, "length_of: expected x, got 'n'"),
        ({"value": 1}, "unknown key `value`"),
    ],
)
def test_bad_options_are_named(options, message):
    signature = specs(x=("UINT8", -1), n=("INT64",)), specs(y=("FP32", -1))
    with pytest.raises(InvalidConfig) as caught:
        executor_for(None, *signature, batchifier=pad(**options))
    assert message in str(caught.value)
