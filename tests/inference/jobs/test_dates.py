"""Dates in a file, as spreadsheets spell them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.core.errors import BadRequest
from tests.inference.jobs.reading import open_rows, read

WHEN = [{"name": "when", "datatype": "DATETIME", "shape": [], "nullable": True}]


@pytest.fixture
def file(tmp_path):
    def write(*cells):
        rows = "".join(f'{at},"{cell}"\n' for at, cell in enumerate(cells))
        (path := tmp_path / "rows.csv").write_text(f"n,when\n{rows}")
        return path

    return write


def dates(path, **options):
    return [row if isinstance(row, str) else row["when"] for row in read(path, WHEN, **options)]


def test_spellings_that_need_no_other_cell(file):
    spelled = {
        "2024-03-01": "2024-03-01",
        " 2024/3/1 ": "2024-03-01",
        "2024. 3. 1.": "2024-03-01",
        "2024年3月1日": "2024-03-01",
        "20240301": "2024-03-01",
        "01 Mar 2024": "2024-03-01",
        "1st Sept. 2024": "2024-09-01",
        "Friday, March 1, 2024": "2024-03-01",
        "2024-03-01 9:05": "2024-03-01T09:05:00",
        "Mar 1, 2024 12:05:01\u202fAM": "2024-03-01T00:05:01",
        "2024/03/01 12:05 pm": "2024-03-01T12:05:00",
        "2024-03-01 10:00:00.123456789-05:00": "2024-03-01T10:00:00.123456789-05:00",
        "2024-03-01T10:00:00.000000-0500": "2024-03-01T10:00:00.000000-05:00",
        "2024-03-01 10:00:00,5 UTC": "2024-03-01T10:00:00.5Z",
        "": "NaT",
        "NaT": "NaT",
        "#N/A": "NaT",
    }
    assert dates(file(*spelled)) == [*spelled.values()]


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["01/02/2024", "13/02/2024"], "2024-02-01"),
        (["1/2/2024 3:00 PM", "1/13/2024 3:00 PM"], "2024-01-02T15:00:00"),
        (["01.02.24", "13.02.24"], "2024-02-01"),
        (["01/02/68", "12/31/99"], "1968-01-02"),
        (["1-Mar-24", "2-Mar-24"], "2024-03-01"),
        (["05/05/2024", "2024-01-02"], "2024-05-05"),
        (["25-Mar-24", "25-Mar-25"], "2024-03-25"),
        (["13/03/2024", "2024-01-03", "2024-02-03", "2024-02-14"], "2024-03-13"),
    ],
)
def test_a_column_shows_its_order(file, cells, first):
    assert dates(file(*cells))[0] == first


def test_the_last_row_of_a_long_file_decides_for_the_first(file):
    path = file(*["01/02/2024"] * 30_000, "01/13/2024")
    assert next(open_rows(path, WHEN).chunks).items.rows()[0]["when"] == "2024-01-02"


def test_each_column_has_its_own_order_in_parquet_too(tmp_path):
    frame = pd.DataFrame({"when": ["1/2/2024", "13/2/2024"], "due": ["1/2/2024", "2/13/2024"]})
    frame.to_parquet(path := tmp_path / "rows.parquet")
    inputs = [*WHEN, WHEN[0] | {"name": "due"}]
    assert read(path, inputs)[0] == {"when": "2024-02-01", "due": "2024-01-02"}
    assert "the dates in due are read month first" in open_rows(path, inputs).notes


@pytest.mark.parametrize(
    ("cells", "question", "order", "answer"),
    [
        (["05/05/2024", "01/02/2024"], "row 2, column when: is the day or", "mdy", "2024-01-02"),
        (["13/02/2024", "02/13/2024", "1/2/2024"], "13/02/2024 in row 1", "dmy", "2024-02-01"),
        (["24-03-01", "24-03-15"], "which is the year in 24-03-01", "ymd", "2024-03-15"),
        (["23-12-01", "24-01-01"], "which is the year in 23-12-01", "ymd", "2024-01-01"),
    ],
)
def test_a_column_that_leaves_doubt_asks(file, cells, question, order, answer):
    with pytest.raises(BadRequest, match=f"{question}.*`date_order`"):
        dates(file(*cells))
    assert dates(file(*cells), date_order=order)[-1] == answer


def test_a_cell_that_is_no_date_fails_its_row_alone(file):
    found = dates(file("02/13/2024", "30/02/2024", "45352", "1/2/2024", "soon"), date_order="dmy")
    assert found[0] == "when: '02/13/2024' is not a date, read day first"
    assert "is not a date" in found[1]
    assert "got the number 45352; format the column as dates" in found[2]
    assert "got 'soon'" in found[4]
    assert found[3] == "2024-02-01"


def test_a_column_that_a_spreadsheet_has_half_converted_is_refused(file):
    # 1, 2 and 13 March, opened where the month comes first.
    with pytest.raises(BadRequest, match=r"row 3, column when: 13/03/2024 is text.* swapped"):
        dates(file("2024-01-03", "2024-02-03", "13/03/2024"))


def test_sparks_times_are_in_utc_and_do_not_overflow(tmp_path):
    when = np.array(["2024-07-01T10:00", "9999-12-31T00:00"], "datetime64[us]")
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"when": when}), path, flavor="spark", store_schema=False)
    assert dates(path) == ["2024-07-01T10:00:00.000000", "9999-12-31T00:00:00.000000"]
    zoned = [WHEN[0] | {"dtype": "datetime64[us]", "zone": "Europe/Zurich"}]
    assert read(path, zoned)[0] == {"when": "2024-07-01T10:00:00.000000Z"}
