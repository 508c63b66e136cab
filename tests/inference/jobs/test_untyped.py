"""Reading a table with no signature, as a model's example is read."""

import datetime
import gzip

import pandas as pd
import pyarrow as pa
import pytest

from batchline.client.example.files import sample_file
from batchline.core.errors import BadRequest
from inference.jobs.options import JobOptions, format_of
from inference.jobs.readers.untyped import read_table


def table_of(path, rows=100, **options):
    return read_table(path, JobOptions(input_format=format_of(path.name), **options), rows, 2**20)


def test_text_is_typed_as_a_job_would_read_it(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "Orders\n\ncount;price;paid;code;day;at;said;flag\n"
        "1;1.234,5;TRUE;007;13.02.2024;2024-03-01 10:00+01:00;yes;0\n"
        "NA;2;;12;01.02.2024;;no;1\n"
    )
    table, spelled = table_of(path)
    assert table.to_pydict() == {
        "count": [1, None],
        "price": [1234.5, 2],
        "paid": [True, None],
        "code": ["007", "12"],
        "day": [datetime.date(2024, 2, 13), datetime.date(2024, 2, 1)],
        "at": [datetime.datetime(2024, 3, 1, 9, tzinfo=datetime.UTC), None],
        "said": ["yes", "no"],
        "flag": [0, 1],
    }
    assert table.schema.types[:3] == [pa.int64(), pa.float64(), pa.bool_()]
    assert spelled["count"].to_pylist() == ["1", "NA"]


def test_every_format_gives_the_frames_first_rows(tmp_path):
    frame = pd.DataFrame(
        {"n": [1, 2, 3], "x": [0.5, None, 1], "t": pd.Categorical(["b", "a", "a"])}
    )
    frame.to_csv(tmp_path / "a.csv.gz", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert table_of(path, 2)[0].to_pydict() == {"n": [1, 2], "x": [0.5, None], "t": ["b", "a"]}
    pd.testing.assert_frame_equal(table_of(tmp_path / "a.parquet")[0].to_pandas(), frame)


def test_a_delimiter_at_the_end_of_each_line_makes_no_column(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b,\n1,2,\n")
    assert table_of(path)[0].to_pydict() == {"a": [1], "b": [2]}


def test_a_ragged_row_is_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2\n3,4\n5\n")
    with pytest.raises(BadRequest, match="row 3: the row has 1 cells"):
        table_of(path)


def test_json_lines_have_dates_in_iso_8601(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"at": "2024-03-01T10:00:00.000", "v": "1.2.10"}')
    assert table_of(path)[0].to_pylist() == [
        {"at": datetime.datetime(2024, 3, 1, 10), "v": "1.2.10"}
    ]


def test_addresses_do_not_decide_the_decimal_mark(tmp_path):
    (path := tmp_path / "rows.csv").write_text("ip,x\n192.168.100.200,1.500\n10.0.0.1,2.250\n")
    assert table_of(path)[0]["x"].to_pylist() == [1.5, 2.25]


def test_an_example_unpacks_only_up_to_the_limit_and_leaves_no_copy(tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"a\n" * 1000))
    with pytest.raises(BadRequest, match="more than 1000 bytes"):
        sample_file(path, max_unpacked_bytes=1000, scratch=tmp_path)
    assert list(tmp_path.iterdir()) == [path]
