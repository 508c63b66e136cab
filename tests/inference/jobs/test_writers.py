"""Tests how a job's results are written in each output format."""

import csv
import datetime
import io
import json

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchline.core.data.items import Block, Items, single
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import object_array
from batchline.core.errors import InvalidInput
from inference.jobs.readers.rows import Chunk
from inference.jobs.results import render
from inference.jobs.writers import write

SPECS = [
    TensorSpec("y", "FP32", (2,)),
    TensorSpec("boxes", "BF16", (-1, 2), optional=True),
    TensorSpec("status", "BYTES", (), optional=True),
]
KEPT = {
    "Y": pa.array([0.1, None, float("nan")], pa.float32()),
    "row": pa.array([datetime.date(2024, 1, 2)] * 3),
}


def written(form, results, specs, **chunk):
    """Each row is rendered apart too, as when it is the only one in its piece."""
    whole = Chunk(results, **chunk)
    pieces = [(at, whole.slice(at, at + 1)) for at in range(len(whole))]
    files = []
    for chunks in ([(0, whole)], pieces):
        write((render(c, c.items, at, specs, form) for at, c in chunks), form, file := io.BytesIO())
        files.append(file.getvalue())
    assert files[0] == files[1]
    return files[0]


def mixed():
    last = {"y": np.float32([0.5, np.inf]), "boxes": np.ones((1, 2), ml_dtypes.bfloat16)}
    last["status"] = object_array([b"\xff"], ())
    blocks = [single(2, last), single(0, {"y": np.float32([1, 2])})]
    return Items(3, blocks, {1: InvalidInput("no", "x")})


def test_json_lines_are_entries_of_results():
    text = written("jsonl", mixed(), SPECS, ids=pa.array(["a", None, None]), kept=KEPT)
    first, second, third = map(json.loads, text.splitlines())
    kept = {"Y": 0.1, "row": "2024-01-02"}
    assert first == {"id": "a", "status": "ok", "outputs": {"y": [1, 2]}, "kept": kept}
    assert second["error"] == {"code": "invalid_input", "path": "x", "message": "no"}
    assert (second["id"], second["row"], second["kept"]["Y"]) == ("1", 2, None)
    assert third["outputs"] == {
        "y": [0.5, "Infinity"],
        "boxes": [[1, 1]],
        "status": {"b64": "/w=="},
    }


def test_csv_has_a_column_for_each_element():
    text = written("csv", mixed(), SPECS, kept=KEPT).decode()
    assert list(csv.reader(io.StringIO(text))) == [
        [
            "row",
            "Y",
            "input.row",
            "status",
            "y_0",
            "y_1",
            "boxes",
            "output.status",
            "error_code",
            "error",
        ],
        ["1", "0.1", "2024-01-02", "ok", "1", "2", "", "", "", ""],
        ["2", "", "2024-01-02", "error", "", "", "", "", "invalid_input", "x: no"],
        ["3", "nan", "2024-01-02", "ok", "0.5", "inf", "[[1.0,1.0]]", "/w==", "", ""],
    ]


def test_parquet_keeps_types():
    table = pq.read_table(io.BytesIO(written("parquet", mixed(), SPECS, kept=KEPT)))
    assert table["y"].type.value_type == table["Y"].type == pa.float32()
    assert table["y"].to_pylist()[:2] == [[1, 2], None]
    assert table["boxes"].to_pylist() == [None, None, [[1, 1]]]
    assert table["output.status"].to_pylist() == [None, None, b"\xff"]


def test_kept_ids_keep_their_type_and_their_gaps():
    chunk = {"ids": pa.array(["1", None, "7"]), "kept": {"id": pa.array([1, None, 7])}}
    table = pq.read_table(io.BytesIO(written("parquet", mixed(), SPECS, **chunk)))
    assert table.column_names[:3] == ["row", "id", "status"]
    assert table["id"].to_pylist() == [1, None, 7]


def test_text_in_csv_cannot_run_as_a_formula():
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    texts = [*risky, "-1.5", "a=b"]
    results = Items(9, [Block(list(range(9)), {"y": object_array(texts, [9])})])
    chunk = {"ids": pa.array(texts), "kept": {"=name": pa.array(texts)}}
    text = written("csv", results, [TensorSpec("y", "STRING", ())], **chunk).decode()
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    for column in ("id", "'=name", "y"):
        assert [row[column] for row in rows] == [*(f"'{each}" for each in risky), "-1.5", "a=b"]


def test_a_rows_digits_do_not_depend_on_its_neighbours():
    results = Items(2, [Block([0, 1], {"y": np.float32([0.1, np.nan])})])
    assert b'{"y":0.1}' in written("jsonl", results, [TensorSpec("y", "FP32", ())])


def test_contributions_are_named_for_their_classes_and_columns():
    spec = TensorSpec("contributions", "FP64", (2, 2), columns=("age", "bias"), classes=("a", "b"))
    results = Items(1, [single(0, {"contributions": np.float64([[1, 2], [3, 4]])})])
    (row,) = csv.DictReader(io.StringIO(written("csv", results, [spec]).decode()))
    assert (row["contributions_a_bias"], row["contributions_b_age"]) == ("2", "3")
