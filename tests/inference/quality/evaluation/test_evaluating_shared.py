"""An evaluation on the stores that several machines share: PostgreSQL and an S3 bucket."""

import numpy as np
import pandas as pd
import pytest

import batchline
from tests.support import postgres, seaweed
from tests.support.models import scale_onnx

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not postgres.find_initdb(), reason=postgres.MISSING),
    pytest.mark.skipif(not seaweed.find_weed(), reason=seaweed.MISSING),
]


def test_an_evaluation_outlives_its_feeder_and_leaves_no_rows_behind(make_stack, tmp_path):
    x = np.arange(400_000.0)
    rows = pd.DataFrame({"x": x, "y": 2 * x + x % 4, "rest": x % 4})
    with postgres.Postgres() as database, seaweed.s3_bucket(tmp_path) as bucket:
        server = make_stack(BATCHLINE_DATABASE_URL=database.url, BATCHLINE_STORAGE_URL=bucket.url)
        server.register("double", scale_onnx(tmp_path))
        killed = []

        def kill_the_feeder_once(found):
            if found["rows"] and not killed:
                killed.extend(c for c in server.web.children() if "inference.jobs" in c.cmdline())
                killed[0].kill()

        def stored():
            listed = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="artifacts/")
            return sorted(each["Key"].rpartition("/")[2] for each in listed["Contents"])

        before = stored()
        with batchline.Client(server.url, server.manage_key) as client:
            found = client.evaluate(
                "double", rows, label="y", by="rest", save_as="all", progress=kill_the_feeder_once
            )
            assert (found["evaluated"], found["metrics"]["mae"]) == (len(rows), 1.5)
            assert [group["metrics"]["mae"] for group in found["groups"]] == [0, 1, 2, 3]
            assert client.version("double")["metrics"]["all/mae"] == 1.5
            kept = sorted([*before, "results.parquet", "rows"])
            server.web.wait_until(lambda: stored() == kept, "the job's files are deleted")
            client.delete_dataset("double", "all")
        assert stored() == before
        assert "a feeder of jobs died" in server.web.log
