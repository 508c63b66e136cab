"""Jobs on a small disk that fills."""

import os

import pytest

from tests.inference.jobs.test_running import counting, doubled, ended, start
from tests.support.models import scale_onnx
from tests.support.small_disk import small_disk


@pytest.fixture
def site(make_stack):
    stack = make_stack(start=False)
    with small_disk(stack.home) as stack.disk:
        stack.start_up()
        stack.register("double", scale_onnx(stack.folder / "model"))
        yield stack


def test_deleting_a_job_makes_room_on_a_full_disk(site):
    job = start(site, "double", "rows.parquet", os.urandom(8 * 2**20))
    assert ended(site, job)["status"] == "failed"
    site.disk.fill()
    # Use up what room the database's files have left inside.
    for number in range(10_000):
        made = site.http.post(
            "/api/v1/keys", json={"name": str(number)}, headers=site.manage_headers
        )
        if made.status_code != 201:
            break
    rows = {"file": ("rows.csv", "x\n1\n")}
    refused = site.http.post("/api/v1/jobs", data={"model": "double"}, files=rows)

    assert site.http.delete(job).status_code == 204
    assert refused.status_code == 503
    assert "the disk is full" in refused.text
    ended(site, job := counting(site, 3, "double"))
    assert doubled(site, job) == [0, 2, 4]


def test_a_job_with_no_room_for_its_output_leaves_none_of_it_and_goes_on_later(make_stack):
    site = make_stack(start=False)
    (store := site.home / "artifacts").mkdir()
    with small_disk(store, megabytes=5):
        site.start_up()
        site.register("double", scale_onnx(site.folder / "model"))
        (ballast := store / "ballast").write_bytes(bytes(2**21))
        # There is room for the input and for the parts, 1.2 MB each, but not for the output too.
        rows = "note,x\n" + f"{'a' * 1200},1\n" * 1000
        job = start(site, "double", "rows.csv", rows, keep="note")
        failed = ended(site, job)
        assert "the disk is full" in failed["error"]["message"]
        assert failed["done_rows"] == 1000
        assert not [*store.glob("jobs/*/output*")]

        ballast.unlink()
        assert site.http.post(f"{job}/retry").status_code == 202
        assert ended(site, job)["status"] == "done"
        assert doubled(site, job) == [2] * 1000
