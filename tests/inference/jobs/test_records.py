"""Reading many plain lines at once gives the records that reading line by line gives."""

import random

import pytest

from batchline.core.errors import BadRequest
from inference.jobs.readers import records

DIALECT = records.Dialect(",", width=2, named=2, spaced=False, headed=True)
ODD_LINES = ["", ",", " , ", "1", "1,2,3", '"a,b",2', '"two\nlines",2', '"a\r\n1,2\r\n",2', "é,ü"]


def read(path):
    try:
        found = list(records.records(path, 1, DIALECT, True))
    except BadRequest as error:
        return str(error), 0
    longest = max(len(run) for run, _ in found)
    return [(text, fault) for run, fault in found for text in run], longest


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", ["", "8,9", '"open,1'])
def test_no_record_depends_on_where_a_run_ends(tmp_path, monkeypatch, ending, last):
    seeded, path = random.Random(0), tmp_path / "rows.csv"
    lines = [seeded.choice(ODD_LINES) if n % 9 == 0 else f"{n},{-n}" for n in range(300)]
    path.write_bytes(ending.join(["a,b", *lines, last]).encode())
    monkeypatch.setattr(records, "_RUN_CHARACTERS", 0)
    expected, longest = read(path)
    assert longest <= 1
    for size in range(1, 40):
        monkeypatch.setattr(records, "_RUN_CHARACTERS", size)
        found, longest = read(path)
        assert found == expected
    assert longest > 1 or isinstance(expected, str)
