"""The datatype DATETIME: what it takes, what it keeps, and what it refuses."""

import datetime

import numpy as np
import pandas
import pytest

from batchline.core.data import datetimes
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import Misfit
from batchline.core.data.values import to_array
from tests.support.inspected import loaded
from tests.support.models import python_model, tensor


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("2024-03-01", "2024-03-01"),
        ("2024-03-01 10:00:00-05:00", "2024-03-01T10:00:00-05:00"),
        ("9999-12-31T23:59:59.123456789Z", "9999-12-31T23:59:59.123456789Z"),
        ("2024-03-01t10:00z", "2024-03-01T10:00:00Z"),
        ("20240301T100000,5+0530", "2024-03-01T10:00:00.5+05:30"),
        ("2024-03-01 10:00:00+01", "2024-03-01T10:00:00+01:00"),
        (b"2024-03-01T10:00", "2024-03-01T10:00:00"),
        (datetime.date(1, 1, 1), "0001-01-01"),
        (pandas.Timestamp(1, tz="Europe/Zurich"), "1970-01-01T01:00:00.000000001+01:00"),
        (np.datetime64("2024-03-01T10:00:00.120000000"), "2024-03-01T10:00:00.120"),
        (np.datetime64("2024-03"), "2024-03-01"),
        (pandas.NaT, "NaT"),
    ],
)
def test_each_spelling_becomes_one_text_with_its_own_offset(given, kept):
    assert to_array(given, "DATETIME").item() == kept
    assert to_array([given, "NaT"], "DATETIME").tolist() == [kept, "NaT"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("2023-02-29", "a day or a time that does not exist"),
        ("2024-03-01T24:00:00", "a day or a time that does not exist"),
        ("2024-03-01T10:00:00+25:00", "an offset that does not exist"),
        ("2024-03-01T10:00:00.1234567891", "other text"),
        ("2024-03-01\n2024-03-02", "other text"),
        ("01/03/2024", "other text"),
        ("now", "other text"),
        ("", "other text"),
        (1709287200, "a number"),
        (np.array([1.5]), "float"),
    ],
)
def test_anything_else_is_refused(given, cause):
    with pytest.raises(Misfit, match=f"got {cause}$"):
        to_array(given, "DATETIME")


def test_column_in_a_zone_is_written_and_read_as_pandas_does():
    instants = np.random.default_rng(0).integers(-4 * 10**18, 4 * 10**18, 200).astype("M8[ns]")
    instants[::7] = "NaT"
    column = pandas.DatetimeIndex(instants, tz="UTC").tz_convert("America/St_Johns")
    texts = datetimes.write(column.tz_localize(None).to_numpy(), instants)
    assert texts.tolist() == ["NaT" if t is pandas.NaT else text(t) for t in column]

    clock, nanoseconds, offset = datetimes.take_apart(to_array(texts, "DATETIME").tolist())
    read = clock + nanoseconds.astype("m8[ns]") - np.nan_to_num(offset).astype("m8[s]")
    np.testing.assert_array_equal(read, instants)


def text(time):
    offset = time.to_pydatetime(warn=False).isoformat(timespec="seconds")[19:]
    return f"{time.tz_localize(None).isoformat()}{offset}"


def test_column_that_had_no_zone_refuses_an_offset_that_would_need_a_guess():
    naive = TensorSpec("at", "DATETIME", (), dtype="datetime64[ns]")
    assert naive.fit("2024-03-01T10:00:00Z").item() == "2024-03-01T10:00:00Z"
    with pytest.raises(Misfit, match="no zone"):
        naive.fit("2024-03-01T10:00:00+02:00")


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        ("pandas.to_datetime(x, utc=True).tz_convert('Asia/Tokyo')", "2024-03-01T18:00:00+09:00"),
        ("pandas.to_datetime(x, utc=True).tz_convert(None).to_numpy()", "2024-03-01T09:00:00"),
        ("[time.date() for time in pandas.to_datetime(x, utc=True)]", "2024-03-01"),
    ],
)
def test_python_models_output_is_inferred_as_a_datetime(tmp_path, returned, text):
    folder = python_model(tmp_path, f'import pandas\nreturn {{"y": {returned}}}')
    version = loaded(folder, {"signature": {"inputs": [tensor("x", "DATETIME")]}})
    assert version.config.signature.outputs[0].datatype == "DATETIME"
    assert version.run({"x": "2024-03-01T10:00:00+01:00"})[0]["y"] == text
