"""Jobs in the admin: a failed one is corrected with no new upload, and lists its failed rows."""

import re
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.inference.pipelines.served import add_model, ready
from tests.support.models import config, python_model

# While the file `hold` exists, row 700 waits.
HELD = """
from pathlib import Path
while 700 in x and Path({hold!r}).exists():
    time.sleep(0.02)
return {{"y": x / 2}}
"""
A_DAY_EARLIER = """
from datetime import timedelta
from django.db.models import F
from inference.models import Job
Job.objects.filter(pk={pk}).update(started_at=F("started_at") - timedelta(days=1))
"""


@pytest.fixture(scope="module")
def hold(stack, tmp_path_factory):
    hold = tmp_path_factory.mktemp("halve") / "hold"
    model = python_model(hold.with_name("model"), HELD.format(hold=str(hold)))
    ready(stack, add_model(stack, "halve", model, config("FP64", batching={"max_items": 16})))
    yield hold
    hold.unlink(missing_ok=True)


def start(page, path):
    page.goto("/admin/inference/job/add/?model=halve")
    page.get_by_label("Or a folder" if path.is_dir() else "File", exact=True).set_input_files(path)
    page.get_by_role("button", name="Start job").click()


def results(page, **dialect):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download results").click()
    return pd.read_csv(Path(download.value.path()), **dialect)


def test_a_failed_job_is_corrected_and_lists_its_failed_rows(page, hold, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("x;client_id\n1,5;Zoé\noops;Bo\n".encode("cp1252"))
    start(page, path)
    expect(page.locator(".notice.failed")).to_contain_text(
        "line 2 is not UTF-8 text; set “Encoding”"
    )
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)

    path.unlink()
    page.get_by_role("link", name="Change and run again").click()
    page.get_by_label("Encoding").fill("cp1252")
    page.get_by_role("button", name="Start job").click()
    failed = page.locator("#failed-rows").get_by_role("row").last.get_by_role("cell")
    expect(failed).to_have_text(["2", "Bo", "x: expected FP64, got 'oops'"])
    scored = results(page, sep=";", decimal=",")
    assert scored.loc[0, ["client_id", "y", "model_version"]].tolist() == ["Zoé", 0.75, "halve@1"]


def test_a_folder_keeps_its_partitions(page, hold, tmp_path):
    frame = pd.DataFrame({"order_id": ["a", "b"], "x": [2, 4]})
    frame.to_parquet(tmp_path / "rows", partition_cols=["x"], basename_template="part-{i}.parquet")
    (tmp_path / "rows/_SUCCESS").touch()
    start(page, tmp_path / "rows")
    assert results(page)[["order_id", "y"]].to_numpy().tolist() == [["a", 1], ["b", 2]]


def test_the_rate_of_a_resumed_job_does_not_count_its_pause(page, stack, hold, tmp_path):
    hold.touch()
    (path := tmp_path / "rows.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(1000)))
    start(page, path)
    expect(page.get_by_text("Rows done")).to_contain_text("of 1,000")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    stack.python(A_DAY_EARLIER.format(pk=re.search(r"job/(\d+)", page.url)[1]))
    hold.unlink()
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("link", name="Download results")).to_be_visible()
    # Over the day it would be 0.01.
    rate = page.get_by_text("Rows a second").locator("strong").inner_text()
    assert float(rate.replace(",", "")) > 1
