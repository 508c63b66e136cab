"""Which columns feed which inputs, in every format that has columns."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from batchline.core.errors import BadRequest
from tests.inference.jobs.reading import open_rows, read
from tests.support.models import tensor

IRIS = {"sepal_length": 5, "sepal_width": 3.5, "petal_length": 1.5, "petal_width": 0.25}
SETOSA = [{"x": [5, 3.5, 1.5, 0.25]}]
UNNAMED = [tensor("x", "FP32", [4])]
NAMED = [tensor("x", "FP32", [4], columns=list(IRIS))]


@pytest.fixture(params=["csv", "jsonl", "parquet", "npz"])
def saved(request, tmp_path):
    def save(row):
        frame, path = pd.DataFrame([row]), tmp_path / f"rows.{request.param}"
        if request.param == "npz":
            np.savez(path, **{name: np.array([cell]) for name, cell in row.items()})
        elif request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{request.param}")(path, index=False)
        return path

    return save


def advised(path, inputs, **options):
    """The columns that the refusal's last words give."""
    with pytest.raises(BadRequest) as refusal:
        open_rows(path, inputs, **options)
    [line] = shlex.split(re.search(r"--columns (.*)$", str(refusal.value))[1])
    return tuple(line.split(","))


def test_named_elements_are_matched_by_name(saved):
    shuffled = {"plot": 7} | dict(sorted(IRIS.items()))
    assert read(saved(shuffled), NAMED) == SETOSA
    as_in_r = {name.title().replace("_", "."): cell for name, cell in shuffled.items()}
    assert read(saved(as_in_r), NAMED, keep=("Petal.Width",)) == SETOSA
    del shuffled["sepal_width"]
    with pytest.raises(BadRequest, match="missing column: sepal_width; the file has plot"):
        open_rows(saved(shuffled), NAMED)


@pytest.mark.parametrize("inputs", [NAMED, UNNAMED])
@pytest.mark.parametrize("names", ["0 1 2 3", "f0 f1 f2 f3", "V1 V2 V3 V4", "a b c d"])
def test_names_that_only_count_fill_by_position(saved, inputs, names):
    row = dict(zip(names.split(), IRIS.values(), strict=True))
    assert read(saved(row), inputs) == read(saved(row), inputs, keep=(min(row),)) == SETOSA


@pytest.mark.parametrize("names", [sorted(IRIS), ["f0", "f1", "f10", "f2"], [*"bacd"]])
def test_other_names_need_the_callers_word(saved, names):
    path = saved(dict(zip(names, IRIS.values(), strict=True)))
    assert advised(path, UNNAMED) == tuple(names)
    assert (
        read(path, UNNAMED, columns=tuple(names)) == read(path, UNNAMED, columns=("*",)) == SETOSA
    )


def test_the_refusal_puts_near_names_in_the_models_order(saved):
    path = saved({f"{name} (cm)".replace("_", " "): cell for name, cell in sorted(IRIS.items())})
    assert read(path, NAMED, columns=advised(path, NAMED)) == SETOSA


def test_a_stated_order_cannot_contradict_the_models(saved):
    with pytest.raises(BadRequest, match="petal_length is out of place"):
        open_rows(saved(IRIS), NAMED, columns=tuple(sorted(IRIS)))


@pytest.mark.parametrize("columns", [(), ("*",)])
@pytest.mark.parametrize("names", ["a b c", "ash hue proline"])
def test_a_kept_id_does_not_stand_in_for_a_missing_feature(saved, names, columns):
    path = saved({"sample_id": 1} | dict.fromkeys(names.split(), 2.5))
    with pytest.raises(BadRequest, match=r"missing column: x.*3 are numeric and not kept"):
        open_rows(path, UNNAMED, keep=("sample_id",), columns=columns)


def test_a_kept_column_of_a_file_with_no_header_is_no_feature(tmp_path):
    (path := tmp_path / "rows.csv").write_text("1,3.5,1.5,0.25\n")
    with pytest.raises(BadRequest, match="missing column"):
        open_rows(path, UNNAMED, keep=("1",))


def test_a_name_matches_however_its_accents_and_spaces_are_stored(saved):
    assert read(saved({"An\u0303o\u00a0uno": 2}), [tensor("a\u00f1o_uno")]) == [{"a\u00f1o_uno": 2}]


def test_elements_may_be_named_by_numbers(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Spectra\n402,400\n2,1\n")
    assert read(path, [tensor("x", "FP32", [2], columns=["400", "402"])]) == [{"x": [1, 2]}]


def test_a_column_that_is_close_to_an_optional_input_is_refused(saved):
    inputs = [tensor("price"), tensor("discount", default=0)]
    path = saved({"price": 2, "discount_pct": 10})
    with pytest.raises(BadRequest, match=r"discount_pct is not used.*optional input discount"):
        open_rows(path, inputs)
    plain = [{"price": 2, "discount": 0}]
    assert read(path, inputs, keep=("discount_pct",)) == plain
    assert read(saved({"price": 2, "shop": 10}), inputs) == plain
    assert read(saved({"price": 2, "discount": 0, "discount_pct": 10}), inputs) == plain


def test_an_optional_vector_is_not_left_out_for_lack_of_an_element(saved):
    inputs = [tensor("price"), tensor("w", "FP32", [3], default=0)]
    with pytest.raises(BadRequest, match="the columns w_0, w_1 cannot fill"):
        open_rows(saved({"price": 2, "w_0": 1, "w_1": 1}), inputs)


def test_a_column_that_is_named_as_a_parameter_is_refused(saved):
    path, takes = saved({"price": 2, "Rate": 3}), [{"name": "rate", "type": "number", "default": 1}]
    with pytest.raises(BadRequest, match="Rate has the name of a parameter"):
        open_rows(path, [tensor("price")], takes=takes)
    assert read(path, [tensor("price")], takes=takes, keep=("rate",)) == [{"price": 2}]
