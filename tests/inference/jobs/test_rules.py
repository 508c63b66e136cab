"""Who may do what with a job, and how long it lasts. No row is run here."""

import json
import os
from datetime import timedelta
from types import SimpleNamespace

import pyarrow as pa
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.utils import timezone

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import Conflict, NotFound
from batchline.core.versions import InspectionResult
from inference.jobs import feeders, files, lifecycle
from inference.jobs.parts import LeaseLost, Parts
from inference.jobs.results import ERROR_CODE, render
from inference.models import Job
from registry.artifacts.ownership import claim_store
from registry.auth.keys import create_key
from registry.models import Delivery, Installation, ModelVersion, RegisteredModel
from registry.versions import edits
from tests.inference.jobs.reading import open_rows


@pytest.fixture(autouse=True)
def version(db, settings, tmp_path):
    settings.STORAGES = settings.STORAGES | {
        "default": settings.STORAGES["default"] | {"OPTIONS": {"location": str(tmp_path)}}
    }
    version = ModelVersion(model=RegisteredModel.objects.create(name="m"), number=1, status="ready")
    version.inspection = InspectionResult(
        Signature(*[(TensorSpec(name, "FP32", ()),) for name in "xy"])
    )
    version.save()
    return version


def caller(name="ann", **limits):
    return Client(headers={"Authorization": f"Bearer {create_key(name, **limits)[1]}"})


def post(client, text=b"x\n1\n", name="rows.csv", path="/api/v1/jobs/", headers=None, **fields):
    form = {"model": "m@1", "file": SimpleUploadedFile(name, text)} | fields
    return client.post(path, form, headers=headers)


def test_a_job_belongs_to_the_key_that_made_it():
    ann, bob = caller(), caller("bob", scope="manage")
    job = post(ann).headers["Location"]
    assert [each["status"] for each in ann.get("/api/v1/jobs").json()["results"]] == ["pending"]
    assert bob.get("/api/v1/jobs").json()["results"] == []
    tries = [bob.get(job), bob.delete(job), bob.get(f"{job}/output")]
    tries += [bob.post(f"{job}/cancel"), bob.post(f"{job}/retry")]
    assert [each.status_code for each in tries] == [404] * 5
    assert post(caller("cat", models=["other"])).status_code == 403


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"name": "rows.sav"}, 400, "cannot tell the format"),
        ({"format": "xml"}, 400, "format: "),
        ({"kep": "a"}, 400, "unknown key"),
        ({"outputs": "z"}, 400, "unknown output"),
        ({"parameters": "{"}, 400, "parameters"),
        ({"parameters": '{"k": 1}'}, 400, "unknown parameter"),
        ({"file": "rows.csv"}, 400, "file=@PATH"),
        ({"model": "m@2"}, 404, "no version 2"),
        ({"callback_url": "http://127.0.0.1:1/"}, 403, "BATCHLINE_CALLBACK_URLS"),
        ({"text": b"1" * 2000}, 413, "BATCHLINE_MAX_JOB_BYTES"),
    ],
)
def test_a_job_that_cannot_run_is_refused(settings, tmp_path, fields, status, cause):
    settings.BATCHLINE_MAX_JOB_BYTES = 1000
    refusal = post(caller(), **fields)
    assert refusal.status_code == status
    assert cause in refusal.json()["error"]["message"]
    assert not Job.objects.exists()
    assert not [*tmp_path.rglob("input")]


def test_images_that_their_results_could_not_tell_apart_are_refused():
    ann = caller()

    def send(*names):
        return post(ann, file=[SimpleUploadedFile(name, b"A") for name in names])

    assert send("1.png", "2.png", ".DS_Store", ".DS_Store").status_code == 202
    assert "2 files are named '1.png'" in send("cats/1.png", "dogs/1.png").text


@pytest.mark.parametrize("act", [lifecycle.cancel, lifecycle.retry])
def test_a_job_that_was_deleted_meanwhile_is_not_found(act):
    post(caller())
    job = Job.objects.get()
    lifecycle.delete(Job.objects.get())
    with pytest.raises(NotFound):
        act(job)


def test_an_idempotency_key_makes_one_job(monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_OPEN_JOBS", 1)
    ann, once = caller(), {"Idempotency-Key": "k"}
    assert post(ann, headers=once).json()["id"] == post(ann, headers=once).json()["id"]
    assert post(ann, b"x\n2\n", headers=once).status_code == 409
    assert post(ann).status_code == 429


def test_a_callback_is_told_once_that_the_job_ended(settings):
    settings.BATCHLINE_CALLBACK_URLS = ["http://127.0.0.1:1"]
    job = post(ann := caller(), callback_url="http://127.0.0.1:1/done").headers["Location"]
    ann.post(f"{job}/cancel")
    ann.post(f"{job}/cancel")
    message = json.loads(Delivery.objects.get().body)
    assert (message["type"], message["data"]) == ("job.cancelled", ann.get(job).json())


def test_a_version_stays_while_a_job_needs_it(version, redis_url):
    job = post(ann := caller()).headers["Location"]
    with pytest.raises(Conflict, match="needed by the job"):
        edits.delete_version(version)
    ann.post(f"{job}/cancel")
    edits.delete_version(version)
    assert ann.post(f"{job}/retry").status_code == 404


def test_a_feeder_that_lost_its_job_saves_nothing():
    post(caller())
    job = feeders.take_job("first")
    assert feeders.take_job("second") is None
    parts = Parts(job, feeders.leased_by("first"))
    Job.objects.update(leased_until=timezone.now())
    assert feeders.take_job("second") == job
    parts.add(pa.table({ERROR_CODE: pa.nulls(1, pa.string())}))
    with pytest.raises(LeaseLost):
        parts.save()
    assert not job.parts.exists()


def test_an_evaluation_does_not_wait_for_other_jobs(settings, monkeypatch):
    settings.BATCHLINE_JOBS_AT_ONCE, taken = 1, []

    def start(command, **_):
        taken.append(feeders.take_job(command[-1]).uid)
        return SimpleNamespace(poll=lambda: None)

    monkeypatch.setattr(feeders.subprocess, "Popen", start)
    ann, children = caller(), feeders.Feeders()
    ids = [post(ann).json()["id"] for _ in range(4)]
    children.tend(), children.tend()
    assert taken == [ids[0]]
    Job.objects.filter(uid__in=ids[2:]).update(owner=Job.EVALUATIONS)
    children.tend(), children.tend()
    assert taken == [ids[0], ids[2]]


def test_a_file_that_keeps_killing_its_feeder_fails_the_job():
    job = post(ann := caller()).headers["Location"]
    for status in ("pending", "pending", "failed"):
        assert feeders.take_job("doomed")
        feeders.record_crash("doomed")
        assert ann.get(job).json()["status"] == status


def test_old_jobs_and_stray_files_are_deleted(tmp_path):
    ann = caller()
    old, recent, waiting = (post(ann).json()["id"] for _ in range(3))
    for uid, days in ((old, 8), (recent, 6)):
        ended = timezone.now() - timedelta(days=days)
        Job.objects.filter(uid=uid).update(status="done", ended_at=ended)
    for uid in ("stray", "uploading"):
        files.save(uid, files.INPUT, SimpleUploadedFile("a", b"a"))
    for uid in ("stray", waiting):
        os.utime(tmp_path / "jobs" / uid / "input", (0, 0))
    lifecycle.prune()
    assert {job.uid for job in Job.objects.all()} == {recent, waiting}
    assert {path.name for path in (tmp_path / "jobs").iterdir()} == {recent, waiting, "uploading"}


def test_another_installation_neither_adds_jobs_nor_deletes_their_files(tmp_path):
    ann = caller()
    os.utime(stored := tmp_path / "jobs" / post(ann).json()["id"] / "input", (0, 0))
    Job.objects.all().delete()
    Installation.objects.update(uid="f" * 32)
    lifecycle.prune()
    assert stored.exists()
    assert "belongs to another installation" in post(ann).text
    claim_store()
    lifecycle.prune()
    assert stored.exists()


def test_a_copy_of_the_database_deletes_no_files_of_jobs_until_it_claims_the_store(
    tmp_path, django_capture_on_commit_callbacks
):
    ann = caller()
    expired, newer, deleted = (post(ann).json()["id"] for _ in range(3))
    Job.objects.filter(uid=expired).update(status="done", ended_at=timezone.now() - timedelta(30))
    Job.objects.filter(uid=newer).delete()
    os.utime(tmp_path / "jobs" / newer / "input", (0, 0))
    record = tmp_path / "owner.json"
    record.write_text(record.read_text().replace('"database":"', '"database":"another '))
    lifecycle.prune()
    assert {path.name for path in (tmp_path / "jobs").iterdir()} == {expired, newer, deleted}
    claim_store()
    with django_capture_on_commit_callbacks(execute=True):
        lifecycle.delete(Job.objects.get())
    assert {path.name for path in (tmp_path / "jobs").iterdir()} == {expired, newer}


def test_a_job_runs_again_on_an_input_that_its_key_sent():
    ann, bob = caller(), caller("bob")
    first = post(ann, b"x\n7\n", "a=1.txt", input_format="jsonl").json()["id"]
    again = {"model": "m@1", "from_job": first, "encoding": "cp1252"}
    assert bob.post("/api/v1/jobs", again).status_code == 404
    job = Job.objects.get(uid=ann.post("/api/v1/jobs", again).json()["id"])
    lifecycle.delete(Job.objects.get(uid=first))
    assert (job.input_name, job.options.input_format) == ("a=1.txt", "jsonl")
    assert b"".join(files.blocks(job.uid, job.input)) == b"x\n7\n"


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_the_admin_lists_failed_rows_a_page_at_a_time(admin_client, tmp_path, form):
    post(caller(), format=form)
    job = feeders.take_job("feeder")
    parts = Parts(job, feeders.leased_by("feeder"))
    rows = "".join(f"c{n},{'<b>' if n % 2 else 1}\n" for n in range(1, 121))
    (path := tmp_path / "rows.csv").write_text(f"customer_id,x\n{rows}")
    (chunk,) = open_rows(path, [{"name": "x", "datatype": "FP32", "shape": []}]).chunks
    for start in range(0, 120, 30):
        piece = chunk.slice(start, start + 30)
        parts.add(render(piece, piece.items, start, [], form))
        parts.save()
    lifecycle.end(Job.objects.all(), Job.Status.DONE, error_counts=parts.error_counts)

    pages = [admin_client.get(f"/admin/inference/job/{job.pk}/change/?page={n}") for n in (1, 2)]
    listed = [(row.row, row.label) for page in pages for row in page.context["failed_rows"]]
    assert listed == [(n, f"c{n}") for n in range(1, 121, 2)]
    assert "x: expected FP32, got &#x27;&lt;b&gt;&#x27;" in pages[1].text
    assert "Retry failed rows" not in pages[1].text


def test_the_admin_starts_cancels_resumes_and_downloads(admin_client):
    add = "/admin/inference/job/add/"
    assert "no version 2" in post(admin_client, path=add, format="csv", model="m@2").text
    refused = post(admin_client, path=add, format="csv", parameters="{top_k: 3}").text
    assert ("not valid JSON" in refused, "the body" in refused) == (True, False)
    refused = admin_client.post(add, {"format": "csv", "model": "m@1"}).text
    assert ("end the file whose rows" in refused, "file: send" in refused) == (True, False)
    page = post(admin_client, name="<b>.csv", path=add, format="csv", keep="a, b").url
    job, actions = Job.objects.get(), page.removesuffix("change/")
    assert job.options.keep == ("a", "b")
    assert "Cancel job" in admin_client.get(page).text
    assert "Resume" in admin_client.post(f"{actions}cancel/", follow=True).text
    assert "Cancel job" in admin_client.post(f"{actions}retry/", follow=True).text

    files.save(job.uid, "output", SimpleUploadedFile("a", b"results"))
    counts = {"rows": 4, "done_rows": 4, "error_counts": {"model_error": 1}}
    lifecycle.end(Job.objects.all(), Job.Status.DONE, output="output", **counts)
    shown = admin_client.get(page).text
    assert all(text in shown for text in ("4 of 4", "Retry failed rows", "&lt;b&gt;.csv"))
    assert "4 of 4" in admin_client.get("/admin/inference/job/").text
    assert admin_client.get(f"{actions}output/").getvalue() == b"results"
    admin_client.post(f"{actions}delete/", {"post": "yes"})
    assert not Job.objects.exists()
