"""Jobs on the stores that several machines share: PostgreSQL, its pool, and an S3 bucket."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import pgbouncer, postgres, seaweed
from tests.support.models import scale_onnx

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.servers,
    pytest.mark.skipif(not postgres.find_initdb(), reason=postgres.MISSING),
]
# The bucket hangs up after every 8 MiB.
DOWNLOAD_IN_PIECES = """
from pathlib import Path
from botocore.exceptions import ResponseStreamingError
from botocore.response import StreamingBody
from inference.jobs.local import LocalJobs

def read(body, size, real=StreamingBody.read):
    if body.tell() >= 2**23:
        raise ResponseStreamingError(error="hung up")
    return real(body, size)

StreamingBody.read = read
LocalJobs().download({uid!r}, Path({target!r}))
"""


def largest_open_file(process):
    sizes = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            sizes.append(descriptor.stat().st_size)
    return max(sizes)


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

        assert server.http.get(job).json()["stored_bytes"] == sum(each["Size"] for each in stored())
        (key,) = (each["Key"] for each in stored() if "/output-" in each["Key"])
        large = os.urandom(60 * 2**20)
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=large)
        with server.http.stream("GET", f"{job}/output") as reply:
            first = next(blocks := reply.iter_bytes())
            assert largest_open_file(server.web) < len(large) / 2
            assert int(reply.headers["Content-Length"]) == len(large)
            assert b"".join([first, *blocks]) == large
        copy = tmp_path / "copy"
        laptop.python(DOWNLOAD_IN_PIECES.format(uid=made.json()["id"], target=str(copy)))
        assert copy.read_bytes() == large

        assert server.http.delete(job).status_code == 204
        assert not stored()
        server.python("from inference.jobs.lifecycle import prune; prune()")
