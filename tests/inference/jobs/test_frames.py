"""A frame that pandas, polars or LibreOffice has saved reaches the model as that same frame."""

import datetime
import shutil
import subprocess

import pandas as pd
import polars as pl
import pytest

from batchline.client.example.reading import read_columns
from batchline.codecs.files.folders import as_one_file
from batchline.core.config.options import to_data
from tests.inference.jobs.reading import open_rows
from tests.support import real_tables
from workers.runtimes.tabular.frames import Frames


def without_zones(frame):
    """Excel has no zones, so its users save what the clock showed."""
    zoned = frame.select_dtypes("datetimetz")
    return frame.assign(**{name: zoned[name].dt.tz_localize(None) for name in zoned})


def in_parts(frame, path):
    path.mkdir()
    for number, start in enumerate(range(0, len(frame), step := len(frame) // 3 + 1)):
        frame[start : start + step].to_parquet(path / f"part-{number:05}.parquet")


WRITERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "european.csv.gz": lambda frame, path: without_zones(frame).to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S.%f", index=False
    ),
    "pandas.xlsx": lambda frame, path: without_zones(frame).to_excel(path),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "parts": in_parts,
    "polars.csv": lambda frame, path: pl.from_pandas(frame).write_csv(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
}


def assert_reaches_the_model(frame, path, **options):
    specs = [column.spec for column in read_columns(frame).columns]
    # Some tail numbers end in NA, which a model that was trained on them knows as a value.
    known = {"maker": ["NA"]}
    inputs = [to_data(s) | {"nullable": True, "not_missing": known.get(s.name, [])} for s in specs]
    frames, names, pieces, start = Frames(specs), list(frame), [], 0
    with as_one_file(path) as file:
        for chunk in open_rows(file, inputs, **options).chunks:
            assert not chunk.items.errors
            for block in chunk.items.blocks:
                rows = [start + index for index in block.indexes]
                columns = {n: frames.column(n, block.tensors.get(n), len(rows)) for n in names}
                pieces.append(pd.DataFrame(columns).set_axis(rows))
            start += len(chunk)
    found = pd.concat(pieces).sort_index().set_axis(frame.index)
    pd.testing.assert_frame_equal(found, frame, rtol=1e-15)


def every_kind():
    times = pd.to_datetime(["2024-03-13 10:00:00.25", None, "1969-07-01 00:00:00.0"])
    return pd.DataFrame(
        {
            "visits": pd.array([123456789012345, None, -1], "Int64"),
            "share": [0.1, 1 / 3, None],
            "member": pd.array([True, None, False], "boolean"),
            "région": pd.Categorical(["Rhône", None, "007"], ["Rhône", "007"], ordered=True),
            "floor": pd.Categorical([3, None, 1]),
            "note": ["a, b; c", None, ' "quoted"\n'],
            "seen": times,
            "paid": times.tz_localize("America/St_Johns"),
            "born": [datetime.date(1990, 12, 31), None, datetime.date(2000, 1, 2)],
        }
    )


@pytest.mark.parametrize("name", WRITERS)
def test_columns_of_every_kind(tmp_path, name):
    WRITERS[name](frame := every_kind(), tmp_path / name)
    assert_reaches_the_model(frame, tmp_path / name)


@pytest.mark.parametrize("name", ["pandas.csv", "pandas.xlsx", "pandas.parquet"])
def test_durations_times_of_day_and_periods(tmp_path, name):
    frame = pd.DataFrame(
        {
            "n": [1, 2, 3],
            "wait": pd.to_timedelta(["1 days 02:00:00.5", None, "-5 min"]),
            "opens": [datetime.time(9, 30), float("nan"), datetime.time(0, 0, 1)],
            "month": pd.PeriodIndex(["2024-03", None, "1969-12"], freq="M"),
            "quarter": pd.PeriodIndex(["2024Q4", None, "1969Q1"], freq="Q"),
        }
    )
    WRITERS[name](frame, tmp_path / name)
    assert_reaches_the_model(frame, tmp_path / name)


@pytest.fixture(params=["penguins", "flights"])
def real(request):
    return real_tables.penguins() if request.param == "penguins" else real_tables.flights(6000)[0]


@pytest.mark.heavy
@pytest.mark.parametrize("name", WRITERS)
def test_real_tables(tmp_path, real, name):
    WRITERS[name](real, tmp_path / name)
    assert_reaches_the_model(real, tmp_path / name)


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice's `soffice` on PATH")
@pytest.mark.parametrize(
    ("kind", "encoding"),
    [("xlsx", ""), ("xls", ""), ("ods", ""), ("csv:Text - txt - csv (StarCalc):59,34,1", "cp1252")],
)
def test_real_tables_that_libreoffice_has_saved(tmp_path, real, kind, encoding):
    without_zones(real).to_excel(source := tmp_path / "rows.xlsx", index=False)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", kind, "--outdir", tmp_path / "out"]
    subprocess.run([*command, source], check=True, capture_output=True)
    (saved,) = (tmp_path / "out").iterdir()
    assert_reaches_the_model(real, saved, encoding=encoding)
