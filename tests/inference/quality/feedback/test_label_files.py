"""Tables of labels, as people save them."""

import numpy as np
import pandas as pd
import pytest

from batchline.core.errors import BadRequest, TooLarge
from inference.quality.feedback import label_files
from tests.support.feedback import classifier, regressor

pytestmark = pytest.mark.usefixtures("store")

A, B, C = "a" * 32, "b" * 32, "0123456789abcdef" * 2
FRAME = pd.DataFrame(
    {"note": "x", "request_id": [B, A, C, B], "id": [0, 7, 1, 0], "label": [2.5, 1250.75, None, 3]}
)
SAVERS = {
    "a.csv": lambda frame, path: frame.astype({"id": float}).to_csv(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False, na_rep="NA"),
    "german.csv": lambda frame, path: frame.rename(columns=str.title).to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    "a.parquet": lambda frame, path: frame.astype({"id": float}).to_parquet(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.npz": lambda frame, path: np.savez(
        path, request_id=frame.request_id.to_numpy(str), id=frame.id, label=frame.label
    ),
}


def take(version, path, text=None, **fields):
    if text is not None:
        path.write_text(text)
    reply = label_files.take_file(version.model, path, path.name, fields)
    return reply, {row[:2]: row[2] for row in version.model.labels.values_list(*COLUMNS)}


COLUMNS = ("request_id", "item_id", "value")


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_labels(tmp_path, name):
    SAVERS[name](FRAME, tmp_path / name)
    reply, stored = take(regressor(), tmp_path / name)
    assert [reply[count] for count in ("rows", "accepted", "empty", "failed")] == [4, 3, 1, 0]
    assert stored == {(B, "0"): "3", (A, "7"): "1250.75"}


def test_a_bad_row_fails_alone_under_its_number(tmp_path):
    text = f"request_id,id,y\n{B},0,1\nnope,0,1\n\n,,1\n{A},0,lots\n{A},1\n,own,2\n"
    reply, stored = take(regressor(), tmp_path / "a.csv", text, label="y")
    assert stored == {(B, "0"): "1", ("", "own"): "2"}
    assert reply["failed"] == 4
    assert [each["row"] for each in reply["failures"]] == [2, 4, 5, 6]
    assert reply["failures"][2]["message"] == "y: expected a number"


def test_json_lines_may_mix_types_and_ways_to_name_an_item(tmp_path):
    lines = ['{"id": 5, "label": true}', "{", f'{{"request_id": "{A}", "label": "no"}}']
    text = "\n".join([*lines, '{"id": "x", "label": [1]}'])
    reply, stored = take(classifier(), tmp_path / "a.jsonl", text)
    assert stored == {("", "5"): "true", (A, ""): "no"}
    assert [each["row"] for each in reply["failures"]] == [2, 4]


def test_a_class_may_be_called_none(tmp_path):
    text = "id,label\n007,None\n8,NA\n"
    reply, stored = take(classifier(classes=("None", "Mild")), tmp_path / "a.csv", text)
    assert (stored, reply["empty"]) == ({("", "007"): "None"}, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,outcome\n1,2\n", "no column 'label'; the file has id, outcome"),
        ("row,label\n1,2\n", "missing column: request_id or id"),
        (f"reqest_id,id,label\n{A},1,2\n", "if reqest_id is that, rename it"),
        ("id,label,label\n1,2,3\n", "columns are named"),
        ('id,label\n1,2\n2,"1,234"\n', "set the option `decimal`"),
        ("id,label\n", "the file has no rows"),
    ],
)
def test_a_bad_file_says_why_and_stores_nothing(tmp_path, text, message):
    version = regressor()
    with pytest.raises(BadRequest, match=message):
        take(version, tmp_path / "a.csv", text)
    assert not version.model.labels.exists()


def test_the_answers_in_an_export_of_the_log_are_not_taken_for_labels(tmp_path):
    version, path = classifier(), tmp_path / "a.csv"
    path.write_text(f"request_id,id,model_version,error_code,label,truth\n{A},0,m@1,,yes,no\n")
    with pytest.raises(BadRequest, match="the model's own answers"):
        take(version, path)
    assert take(version, path, label="truth")[1] == {(A, "0"): "no"}


def test_an_input_named_id_in_an_export_is_not_taken_for_the_items_id(tmp_path):
    text = f"request_id,log.id,id,truth\n{A},0,1,no\n"
    assert take(classifier(), tmp_path / "a.csv", text, label="truth")[1] == {(A, "0"): "no"}


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(label_files, "MAX_ROWS", 1)
    with pytest.raises(TooLarge, match="has 2 rows"):
        take(regressor(), tmp_path / "a.csv", "id,label\n1,2\n2,3\n")
