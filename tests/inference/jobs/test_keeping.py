"""Which of a file's columns come back beside its results, and in which dialect."""

import io

import pandas as pd
import pytest

from batchline.core.data.signature import TensorSpec
from inference.jobs.results import render
from inference.jobs.writers import write
from tests.inference.jobs.reading import kept, open_rows, read

X = [{"name": "x", "datatype": "FP64", "shape": []}]


@pytest.fixture
def file(tmp_path):
    def saved(text, name="rows.csv"):
        (path := tmp_path / name).write_text(text)
        return path

    return saved


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("x,paid,customer_id", ["customer_id"]),
        ("name,PassengerId,x", ["PassengerId"]),
        ("Order ID,x,id_client", ["Order ID", "id_client"]),
        (",plot,x", ["plot"]),
        ("x,GRID,paid", []),
        ("plot,x,ID", ["id"]),
    ],
)
def test_ids_are_kept_by_default(file, header, expected):
    assert list(kept(file(f"{header}\n007,007,007\n"), X).items()) == [
        (n, ["007"]) for n in expected
    ]


def test_a_first_column_that_repeats_is_no_id(file):
    assert kept(file("town,x\nBern,1\nBern,2\n"), X) == {}
    assert kept(file('{"sku": "a", "x": 1}\n{"sku": "b", "x": 1}', "a.jsonl"), X) == {
        "id": ["0", "1"],
        "sku": [*"ab"],
    }


def test_columns_that_are_named_replace_the_default(file):
    assert kept(file("customer_id,x,town\n1,2,Bern\n"), X, keep=("town",)) == {"town": ["Bern"]}


def test_a_star_loses_no_column(file):
    path = file(",x,a,a,row,input.row,model_version\n0,1.50,p,q,r,s,t\n")
    assert {name: cell for name, (cell,) in kept(path, X, keep=("*",)).items()} == {
        "Unnamed: 0": "0",
        "x": "1.50",
        "a": "p",
        "a.1": "q",
        "input.input.row": "r",
        "input.row": "s",
        "input.model_version": "t",
    }


def test_a_star_keeps_a_key_that_only_a_late_line_has(file):
    path = file('{"x": 1}\n' * 1200 + '{"x": 2, "note": "late"}\n', "rows.jsonl")
    assert kept(path, X, keep=("*",))["note"][-2:] == [None, "late"]


def test_a_star_does_not_change_which_columns_fill_a_vector(file):
    vector = [X[0] | {"shape": [2]}]
    assert read(file("name,w,h\nann,1,2\n"), vector, keep=("*",), columns=("*",)) == [{"x": [1, 2]}]


@pytest.mark.parametrize(
    ("text", "start", "dialect"),
    [
        ("n;x\n-1.234,5;0,5\n", '"row";', {"sep": ";", "decimal": ",", "thousands": "."}),
        ("\ufeffn;x\n-1234,5;0,5\n", '\ufeff"row";', {"sep": ";", "decimal": ","}),
        ("n\tx\n-1234,5\t0,5\n", '"row"\t', {"sep": "\t", "decimal": ","}),
        ("n;x\n-1234.5;0.5\n", '"row";', {"sep": ";"}),
        ("\ufeffn\tx\n-1234.5\t0.5\n", '"row",', {}),
    ],
)
def test_results_come_back_as_the_same_spreadsheet_reads_them(file, text, start, dialect):
    rows, spec = open_rows(file(text), X), TensorSpec("x", "FP64", ())
    tables = (render(chunk, chunk.items, 0, [spec], "csv", "m@1") for chunk in rows.chunks)
    write(tables, "csv", output := io.BytesIO(), rows.dialect)
    assert output.getvalue().decode().startswith(start)
    (row,) = pd.read_csv(io.BytesIO(output.getvalue()), **dialect).to_dict("records")
    assert (row["n"], row["x"], row["model_version"]) == (-1234.5, 0.5, "m@1")


def test_ids_that_are_stored_as_floats_are_written_in_full(tmp_path):
    ids = [123456789012.0, 1e10, None]
    pd.DataFrame({"id": ids, "shop_id": ids, "x": 1.0}).to_parquet(path := tmp_path / "a.parquet")
    (chunk,) = open_rows(path, X, keep=("shop_id",)).chunks
    table = render(chunk, chunk.items, 0, [], "csv", "m@1")
    assert table["id"].to_pylist() == ["123456789012", "10000000000", "2"]
    assert table["shop_id"].to_pylist() == ["123456789012", "10000000000", None]
