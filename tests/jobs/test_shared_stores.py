"""Jobs on the stores that several machines share: PostgreSQL, its pool, and an S3 bucket."""

import json

import pytest

from tests.support import pgbouncer, postgres, seaweed
from tests.support.models import scale_onnx

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not postgres.find_initdb(), reason=postgres.MISSING),
]


@pytest.mark.skipif(not pgbouncer.find_pgbouncer(), reason=pgbouncer.MISSING)
def test_a_job_runs_and_is_retried_behind_pgbouncer(make_stack, tmp_path):
    with postgres.Postgres() as database, pgbouncer.pooled(database.url) as url:
        stack = make_stack(BATCHLINE_DATABASE_URL=url)
        stack.register("double", scale_onnx(tmp_path))
        rows = {"file": ("rows.csv", "x\n1\noops\n3\n")}
        made = stack.http.post("/api/v1/jobs", data={"model": "double"}, files=rows)
        job = made.headers["Location"]

        def outputs():
            stack.web.wait_until(lambda: stack.http.get(job).json()["ended_at"], "the job ends")
            lines = stack.http.get(f"{job}/output").text.splitlines()
            return [json.loads(line).get("outputs") for line in lines]

        assert outputs() == [{"y": 2}, None, {"y": 6}]
        assert stack.http.post(f"{job}/retry").status_code == 202
        assert outputs() == [{"y": 2}, None, {"y": 6}]
        assert "cursor" not in stack.web.log


@pytest.mark.skipif(not seaweed.find_weed(), reason=seaweed.MISSING)
def test_a_job_made_on_one_machine_runs_on_another(make_stack, tmp_path):
    with postgres.Postgres() as database, seaweed.s3_bucket(tmp_path) as bucket:
        shared = {"BATCHLINE_DATABASE_URL": database.url, "BATCHLINE_STORAGE_URL": bucket.url}
        server = make_stack(**shared)
        laptop = make_stack(start=False, BATCHLINE_REDIS_URL=server.redis_url, **shared)
        laptop.register("double", scale_onnx(tmp_path))
        (rows := tmp_path / "rows.csv").write_text("x\n1\noops\n3\n")
        printed = laptop.cli("predict", "double", rows, check=False)
        results = [json.loads(line).get("outputs") for line in printed.stdout.splitlines()]
        assert results == [{"y": 2}, None, {"y": 6}], printed.stderr

        made = server.http.post(
            "/api/v1/jobs", data={"model": "double"}, files={"file": (rows.name, rows.read_text())}
        )
        job = made.headers["Location"]
        server.web.wait_until(lambda: server.http.get(job).json()["ended_at"], "the job ends")
        assert server.http.get(f"{job}/output").text == printed.stdout

        def stored():
            prefix = f"artifacts/jobs/{made.json()['id']}"
            return bucket.client.list_objects_v2(Bucket=bucket.name, Prefix=prefix).get("Contents")

        assert stored()
        assert server.http.delete(job).status_code == 204
        assert not stored()
        server.python("from inference.jobs.lifecycle import prune; prune()")
