"""Jobs on a real installation: its web process, its feeders and its worker."""

import io
import json
import signal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inference.pipelines.served import add_model, ready, upload
from tests.support.generation import register_letters, repeated
from tests.support.models import config, linear, linear_onnx, python_model, tensor
from tests.support.processes import wait_until

# While the file `hold` exists, row 700 waits. Row 13 fails while `break` does.
PICKY = """
from pathlib import Path
gate = Path({gate!r})
while 700 in x and (gate / "hold").exists():
    (gate / "entered").touch()
    time.sleep(0.02)
if 13 in x and (gate / "break").exists():
    raise ValueError("unlucky")
with (gate / "seen").open("a") as seen:
    print(*x, file=seen)
return {{"y": x * 2}}
"""
UNTIL_A_PART_IS_SAVED = """
import time
from inference.models import JobPart
while not JobPart.objects.filter(job__uid={uid!r}).exists():
    time.sleep(0.05)
"""
# With no `columns`, and parts that must not be read.
AS_FORMAT_1 = """
from inference.models import Job, JobPart
Job.objects.filter(uid={uid!r}).update(format=1, options_json='{{"input_format": "csv"}}')
JobPart.objects.filter(job__uid={uid!r}).update(file="misread")
"""
AS_FORMAT_2 = """
from inference.models import Job
Job.objects.filter(uid={uid!r}).update(format=2, rows=None, status="failed")
Job.objects.get(uid={uid!r}).parts.all().delete()
"""
PIPELINE = """
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata: {name: jobs-chain}
spec:
  steps: [{name: jobs-picky}]
  output: {steps: [jobs-picky]}
"""


@pytest.fixture(scope="module")
def models(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    picky = python_model(folder / "picky", PICKY.format(gate=str(folder)))
    lengths = python_model(folder / "lengths", 'return {"y": np.array([*map(len, x)])}')
    signature = {"inputs": [tensor("x", "BYTES")], "outputs": [tensor("y", "INT64")]}
    small = {"max_items": 16, "max_queued_items": 200}
    ready(
        stack,
        add_model(stack, "jobs-linear", linear_onnx(folder)),
        add_model(stack, "jobs-bytes", lengths, {"signature": signature}),
        add_model(stack, "jobs-picky", picky, config("INT64", batching=small)),
    )
    ready(stack, upload(stack, "jobs-chain", "pipeline.yaml", PIPELINE))
    return folder


@pytest.fixture
def gate(models):
    (models / "seen").write_text("")
    yield models
    for name in ("hold", "entered", "break"):
        (models / name).unlink(missing_ok=True)


def batches(gate):
    return [[*map(int, line.split())] for line in (gate / "seen").read_text().splitlines()]


def start(stack, model, name, content, **fields):
    made = stack.http.post(
        "/api/v1/jobs/", data={"model": model, **fields}, files={"file": (name, content)}
    )
    assert made.status_code == 202, made.text
    return made.headers["Location"]


def counting(stack, count, model="jobs-picky"):
    return start(stack, model, "rows.csv", "x\n" + "".join(f"{n}\n" for n in range(count)))


def until(stack, job, condition):
    return wait_until(lambda: condition(found := stack.http.get(job).json()) and found, "the job")


def ended(stack, job):
    return until(stack, job, lambda found: found["ended_at"])


def doubled(stack, job):
    entries = map(json.loads, stack.http.get(f"{job}/output").text.splitlines())
    return [entry.get("outputs", {}).get("y") for entry in entries]


def test_the_command_writes_what_the_api_would_answer(stack, models, tmp_path):
    items = [{"inputs": {"x": [1, 2, 3, 4.5]}}, {"inputs": {"x": "oops"}}]
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, items)))
    run = stack.cli("predict", "jobs-linear", rows, check=False)
    good, bad = stack.predict("jobs-linear", *(item["inputs"] for item in items)).json()["results"]
    by = {"model_version": "jobs-linear@1"}
    assert [*map(json.loads, run.stdout.splitlines())] == [good | by, bad | by | {"row": 2}]
    assert run.returncode == 3
    assert "2/2" in run.stderr
    assert run.stderr.endswith("2 rows: 1 ok, 1 invalid_input\n")


def test_the_command_runs_a_job_on_a_remote_server(stack, models, tmp_path):
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.key}
    rows, out = tmp_path / "rows.csv", tmp_path / "out.csv"
    rows.write_text("plot;a;b;c;d\n007;1;2;3;4,5\n")
    stack.cli("predict", "jobs-linear", rows, "-o", out, "--keep", "plot", env=remote)
    scored = pd.read_csv(out, sep=";", decimal=",", dtype={"plot": str})
    assert scored[["plot", "model_version"]].to_numpy().tolist() == [["007", "jobs-linear@1"]]
    assert scored.loc[0, "y_0":"y_2"].tolist() == linear([1, 2, 3, 4.5]).tolist()
    written = out.read_text()

    rows.write_text("a,b\n1,2\n")
    run = stack.cli("predict", "jobs-linear", rows, "-o", out, env=remote, check=False)
    assert run.returncode == 1
    assert "rows.csv: missing column: x, or 4 numeric columns" in run.stderr
    assert out.read_text() == written


def test_images_are_named_by_their_files(stack, models):
    sent = [("file", ("b.png", b"second")), ("file", ("a.png", b"\xff"))]
    made = stack.http.post("/api/v1/jobs", data={"model": "jobs-bytes"}, files=sent)
    ended(stack, job := made.headers["Location"])
    entries = map(json.loads, stack.http.get(f"{job}/output").text.splitlines())
    assert [(each["id"], each["outputs"]["y"]) for each in entries] == [("a.png", 1), ("b.png", 6)]


def test_many_rows_come_back_in_order(stack, models):
    x = np.random.default_rng(0).random((40_000, 4), np.float32)
    column = pa.FixedSizeListArray.from_arrays(x.ravel(), 4)
    pq.write_table(pa.table({"x": column}), file := io.BytesIO())
    job = start(stack, "jobs-linear", "rows.parquet", file.getvalue(), format="parquet")
    assert ended(stack, job)["done_rows"] == len(x)
    table = pq.read_table(io.BytesIO(stack.http.get(f"{job}/output").content))
    assert table["row"].to_pylist() == list(range(1, len(x) + 1))
    np.testing.assert_allclose(table["y"].to_pylist(), linear(x), atol=1e-5)
    (kept,) = (stack.home / "artifacts/jobs" / job.rpartition("/")[2]).iterdir()
    assert kept.name.startswith("output")


@pytest.mark.parametrize("model", ["jobs-picky", "jobs-chain"])
def test_a_retry_runs_only_the_failed_rows(stack, gate, model):
    (gate / "break").touch()
    job = counting(stack, 500, model)
    assert ended(stack, job)["error_counts"] == {"model_error": 1}
    assert doubled(stack, job) == [None if n == 13 else 2 * n for n in range(500)]

    (gate / "break").unlink()
    (gate / "seen").write_text("")
    assert stack.http.post(f"{job}/retry").status_code == 202
    assert ended(stack, job)["errors"] == 0
    assert doubled(stack, job) == [2 * n for n in range(500)]
    assert batches(gate) == [[13]]
    assert stack.http.post(f"{job}/retry").status_code == 409


def test_a_job_generates_text(stack):
    prompts = ["ab", "cde", "f"]
    model, rows = register_letters(stack, "jobs-letters"), "\n".join(["Prompt", *prompts])
    job = start(stack, model, "rows.csv", rows, parameters='{"max_new_tokens": 5}', outputs="text")
    assert ended(stack, job)["errors"] == 0
    entries = map(json.loads, stack.http.get(f"{job}/output").text.splitlines())
    assert [entry["outputs"] for entry in entries] == [{"text": repeated(p, 5)} for p in prompts]


def test_a_job_goes_on_from_its_saved_rows(stack, gate):
    (gate / "hold").touch()
    job = counting(stack, 1000)
    wait_until((gate / "entered").exists, "the held row")
    stack.python(UNTIL_A_PART_IS_SAVED.format(uid=job.rpartition("/")[2]))
    assert stack.http.get(f"{job}/output").status_code == 409

    assert stack.http.post(f"{job}/cancel").json()["status"] == "cancelled"
    (gate / "seen").write_text("")
    assert stack.http.post(f"{job}/retry").status_code == 202
    (gate / "hold").unlink()
    assert ended(stack, job)["status"] == "done"
    assert doubled(stack, job) == [2 * n for n in range(1000)]
    assert not any(0 in batch for batch in batches(gate))


def test_a_job_of_the_first_format_starts_again_and_keeps_its_files_order(stack, models):
    rows = "w,h,d,age\n1,2,3,4\n,,,\n1,2,3,oops\n5,6,7,8\n"
    job = start(stack, "jobs-linear", "rows.csv", rows, columns="*")
    assert ended(stack, job)["errors"] == 1
    output = stack.http.get(f"{job}/output").text
    assert [json.loads(line)["id"] for line in output.splitlines()] == ["0", "2", "3"]

    stack.python(AS_FORMAT_1.format(uid=job.rpartition("/")[2]))
    assert stack.http.post(f"{job}/retry").status_code == 202
    assert ended(stack, job)["status"] == "done"
    assert stack.http.get(f"{job}/output").text == output


def test_a_job_of_the_second_format_keeps_the_columns_that_its_parts_have(stack, models):
    rows = "plot_id;a;b;c;d\np;1;2;3;4\nq;1;2;3;oops\n"
    job = start(stack, "jobs-linear", "rows.csv", rows, format="csv")
    assert ended(stack, job)["errors"] == 1
    stack.python(AS_FORMAT_2.format(uid=job.rpartition("/")[2]))
    assert stack.http.post(f"{job}/retry").status_code == 202
    assert ended(stack, job)["status"] == "done"
    header = stack.http.get(f"{job}/output").text.splitlines()[0]
    assert header == '"row","status","y_0","y_1","y_2","error_code","error"'


def test_background_batches_shrink_beside_live_traffic(stack, gate):
    job = counting(stack, 3000)
    until(stack, job, lambda found: stack.predict("jobs-picky", {"x": -1}) and found["ended_at"])
    assert doubled(stack, job) == [2 * n for n in range(3000)]
    sizes = [len(batch) for batch in batches(gate) if -1 not in batch]
    assert sizes.count(4) > len(sizes) / 2


def test_ctrl_c_cancels_the_job_and_writes_nothing(stack, gate, tmp_path):
    (gate / "hold").touch()
    (rows := tmp_path / "rows.csv").write_text("x\n700\n")
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.key}
    command = stack.start("predict", "jobs-picky", rows, "-o", tmp_path / "out.csv", **remote)
    command.wait_until(lambda: "0/1" in command.log, "its progress")
    assert command.terminate(signal.SIGINT) == 1
    assert stack.http.get("/api/v1/jobs").json()["results"][0]["status"] == "cancelled"
    assert [*tmp_path.iterdir()] == [rows]
