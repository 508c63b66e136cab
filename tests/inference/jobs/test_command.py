"""What `batchline predict` refuses before it starts a job."""

from pathlib import Path

import pytest

from batchline.cli.predict import command
from batchline.core.errors import BatchlineError


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("scored.xlsx", r"cannot write \.xlsx"),
        ("scored.csv.gz", r"cannot write \.gz"),
        ("rows.csv", "would replace the input"),
        ("nowhere/scored.csv", "its folder does not exist"),
    ],
)
def test_results_that_could_not_be_written_as_asked(tmp_path, monkeypatch, out, cause):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("x\n1\n")
    with pytest.raises(BatchlineError, match=cause):
        command(["m", "rows.csv", "-o", out], standalone_mode=False)
