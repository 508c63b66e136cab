"""Jobs whose input and output are in a bucket."""

import gzip
import io

import pandas as pd
import pytest

from batchline import Client
from batchline.core.errors import BadRequest, Forbidden
from batchline.settings import _bucket, _storage
from inference.jobs.buckets import check_addresses
from inference.jobs.options import read_options
from tests.support import seaweed
from tests.support.models import scale_onnx


def check(**urls):
    check_addresses(read_options(urls))


@pytest.fixture
def allowed(settings):
    settings.BATCHLINE_JOB_INPUT_URLS = [_bucket(u, "") for u in ("s3://data/in/", "s3://models")]
    settings.BATCHLINE_JOB_OUTPUT_URLS = [_bucket(u, "") for u in ("s3://data", "s3://models")]
    settings.STORAGES = settings.STORAGES | {"default": _storage("s3://models/own/store")}


@pytest.mark.parametrize("field", ["input_url", "output_url"])
def test_no_address_is_allowed_by_default(field):
    with pytest.raises(Forbidden, match=f"BATCHLINE_JOB_{field.upper()}S"):
        check(**{field: "s3://data/in/rows.csv"})


def test_addresses_under_the_allowed_ones_pass(allowed):
    check(input_url="s3://data/in/é #1?.csv", output_url="s3://data/input.csv")
    check(input_url="s3://data/in", output_url="s3://models/own/store-2/out.csv")


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("s3://data/input/rows.csv", "", "not under BATCHLINE_JOB_INPUT_URLS"),
        ("s3://data-2/in/rows.csv", "", "not under"),
        ("s3://data/", "", "not under"),
        ("s3://me:secret@data/in/rows.csv", "", "not under"),
        ("s3://data/in/../secret.csv", "", "expected s3://BUCKET/KEY"),
        ("s3://models//own/store/owner.json", "", "expected s3://BUCKET/KEY"),
        ("/data/in/rows.csv", "", "expected s3://BUCKET/KEY"),
        ("s3://models/own/store/jobs/1/input", "", "own artifact store"),
        ("s3://models/own/", "", "own artifact store"),
        ("", "s3://models/own/store/out.csv", "own artifact store"),
        ("", "s3://data/out/", "name a file"),
        ("", "s3://data/out.xlsx", "cannot write .xlsx"),
        ("s3://data/in/rows.csv", "s3://data/in/rows.csv", "would replace the input"),
        ("s3://data/in/parts/", "s3://data/in/parts/out.parquet", "be part of it"),
    ],
)
def test_other_addresses_are_refused(allowed, source, target, cause):
    with pytest.raises((Forbidden, BadRequest), match=cause):
        check(input_url=source, output_url=target)


@pytest.mark.heavy
@pytest.mark.skipif(not seaweed.find_weed(), reason=seaweed.MISSING)
def test_a_job_reads_and_writes_a_bucket(make_stack, tmp_path):
    with seaweed.s3_bucket(tmp_path) as bucket:

        def put(key, content):
            bucket.client.put_object(Bucket=bucket.name, Key=key, Body=content)

        def get(key):
            return io.BytesIO(bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read())

        out, absent = (bucket.url.replace("models/artifacts", to) for to in ("models/out", "gone"))
        stack = make_stack(
            BATCHLINE_STORAGE_URL=bucket.url,
            BATCHLINE_JOB_INPUT_URLS=f"{bucket.url.replace('/artifacts', '/in')},{absent}",
            BATCHLINE_JOB_OUTPUT_URLS=out,
        )
        stack.register("double", scale_onnx(tmp_path))
        put("in/rows 1.csv.gz", gzip.compress(b"x\n1\noops\n"))
        for key in (
            "parts/day=2/a.parquet",
            "parts/\xa0/day=1/a.parquet",
            "parts-2/day=3/a.parquet",
        ):
            put(f"in/{key}", pd.DataFrame({"x": [float(key[-11])]}).to_parquet())
        put("in/parts/_SUCCESS", b"")

        stack.cli(
            "predict",
            "double",
            "s3://models/in/parts",
            "-o",
            "s3://models/out/a.csv",
            "--keep",
            "*",
        )
        assert pd.read_csv(get("out/a.csv"))[["day", "y"]].to_numpy().tolist() == [[2, 4], [1, 2]]

        with Client(stack.url, stack.key) as client:

            def run(*source, **options):
                return client.jobs.wait(client.jobs.create("double", *source, **options)["id"])

            job = run("s3://models/in/rows 1.csv.gz", output_url="s3://models/out/b.parquet")
            first = pd.read_parquet(get("out/b.parquet"))
            assert first["status"].tolist() == ["ok", "error"]

            # A retry and a job made from this one read the rows that it read.
            put("in/rows 1.csv.gz", gzip.compress(b"x\n5\n"))
            client.jobs.wait(client.jobs.retry(job["id"])["id"])
            pd.testing.assert_frame_equal(pd.read_parquet(get("out/b.parquet")), first)
            assert run(from_job=job["id"])["rows"] == 2

            # Another job replaces an object only if it is asked to.
            again = ("s3://models/in/rows 1.csv.gz",)
            job = run(*again, output_url="s3://models/out/b.parquet", overwrite=False)
            assert (job["rows"], job["error"]["code"]) == (None, "conflict")
            pd.testing.assert_frame_equal(pd.read_parquet(get("out/b.parquet")), first)
            stack.cli("predict", "double", *again, "-o", "s3://models/out/b.parquet", "--overwrite")
            assert pd.read_parquet(get("out/b.parquet"))["y"].tolist() == [10]

            assert "there is nothing at" in run("s3://models/in/none.csv")["error"]["message"]
            assert "(NoSuchBucket)" in run("s3://gone/rows.csv")["error"]["message"]
