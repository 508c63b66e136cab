"""A folder of Parquet parts as a job's input."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.cli import predict
from batchline.codecs.files.folders import as_one_file
from batchline.core.errors import BadRequest, BatchlineError
from tests.inference.jobs.reading import kept, read

X = [{"name": "x", "datatype": "FP64", "shape": [], "nullable": True}]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content)
    return as_one_file(folder)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_partitions_are_columns_and_rows_come_in_the_order_that_pandas_reads(tmp_path, writer):
    towns = ["São Paulo", "a/b=c", "Bern", "Bern"]
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5], "month": [10, 2, 1, 2], "town": towns})
    folder = tmp_path / "rows.parquet"
    if writer == "pandas":
        frame.to_parquet(folder, partition_cols=["month", "town"])
    else:
        pl.from_pandas(frame).write_parquet(folder, partition_by=["month", "town"])
    order = pd.read_parquet(folder, partitioning=None)["x"]
    expected = frame.set_index("x").loc[order].reset_index()
    inputs = [*X, X[0] | {"name": "month", "datatype": "INT8"}]
    inputs += [X[0] | {"name": "town", "datatype": "STRING"}]
    with as_one_file(folder) as path:
        assert read(path, inputs) == expected.to_dict("records")
        assert kept(path, inputs, keep=("*",)) == expected.to_dict("list")


def test_sparks_layout_with_parts_that_differ(tmp_path):
    files = {
        "_SUCCESS": b"",
        "_common_metadata": b"PAR1",
        "README.md": b"May",
        "_temporary/0/part-00009.snappy.parquet": {"x": [9.0]},
        "zip=007/.part-00000-a.snappy.parquet.crc": b"crc",
        "zip=007/part-00001-a.snappy.parquet": {"note": ["b"], "x": [2.5]},
        "zip=007/part-00000-a.snappy.parquet": {"x": [1], "note": [None]},
        "zip=007/part-00002-a.snappy.parquet": {"x": pa.array([], pa.string())},
        "zip=__HIVE_DEFAULT_PARTITION__/part-00000-a.snappy.parquet": {"x": [3.0]},
    }
    with write(tmp_path, files) as path:
        assert read(path, X) == [{"x": 1}, {"x": 2.5}, {"x": 3}]
        columns = kept(path, X, keep=("note", "zip"))
    assert columns == {"note": [None, "b", None], "zip": ["007", "007", None]}


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"b.parquet": {"y": [1.0]}}, "b.parquet: missing column: x, which other parts have"),
        ({"b.parquet": {"x": ["one"]}}, "the parts do not make one table: .* x"),
        ({"b.parquet": b"PAR1 cut short"}, "b.parquet: cannot read it as Parquet"),
        ({"b.parquet": b""}, "b.parquet: cannot read it as Parquet"),
        ({"_delta_log/0.json": b"{}"}, "may hold deleted rows"),
    ],
)
def test_a_folder_that_would_give_wrong_rows_is_refused(tmp_path, other, cause):
    with write(tmp_path, {"a.parquet": {"x": [1.0]}} | other) as path:  # noqa: SIM117
        with pytest.raises(BadRequest, match=cause):
            read(path, X)


def test_images_with_a_table_beside_them_are_images(tmp_path):
    with write(tmp_path, {"a.png": b"A", "metadata.parquet": {"x": [1]}}) as path:
        assert read(path, [X[0] | {"datatype": "BYTES"}])[0] == {"x": b"A"}


def test_parts_need_no_suffix(tmp_path):
    with write(tmp_path, {"000000_0": {"x": [1.0]}, "000001_0": {"x": [2.0]}}) as path:
        assert read(path, X) == [{"x": 1}, {"x": 2}]


def test_the_command_writes_no_results_among_the_parts(tmp_path):
    write(tmp_path, {"a.parquet": {"x": [1.0]}})
    with pytest.raises(BatchlineError, match="would become a part of the input"):
        predict.command(["m", str(tmp_path), "-o", str(tmp_path / "b.parquet")])
