"""What is stored of data sets and evaluations, for how long, and who sees it. No model runs."""

import html
import io
from datetime import timedelta

import pyarrow as pa
import pytest
from django.contrib.auth.models import Group
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BadRequest, Conflict
from batchline.core.metadata import VersionMetadata
from batchline.core.versions import InspectionResult
from inference.jobs import lifecycle as jobs
from inference.models import Job
from inference.quality.evaluation import datasets, lifecycle, scoring
from inference.quality.evaluation.report import MAX_GROUPS
from registry.artifacts.collection import collect
from registry.artifacts.ownership import claim_store
from registry.models import Artifact, Dataset, Evaluation, ModelVersion, RegisteredModel
from registry.versions import edits
from registry.versions.metadata import set_metadata
from tests.registry.frontends import Admin, Api

SECRET = "<img src=secret>"


@pytest.fixture(autouse=True)
def version(db, settings, tmp_path, monkeypatch, redis_url):
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(tmp_path)}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    monkeypatch.setattr("django.db.transaction.on_commit", lambda function: function())
    version = ModelVersion(model=RegisteredModel.objects.create(name="m"), number=1, status="ready")
    outputs = (TensorSpec("label", "STRING", (), classes=("a", "b")),)
    version.inspection = InspectionResult(Signature((TensorSpec("x", "FP32", ()),), outputs))
    version.save()
    return version


def sent(text=b"rows", name="test.csv"):
    return [(name, io.BytesIO(text))]


def keep(version, text=b"rows", name="", **fields):
    return datasets.keep_dataset(version.model, sent(text), {"label": "y"} | fields, "ann", name)


def start(version, text=b"rows", **fields):
    return lifecycle.start(version.snapshot(), sent(text), {"label": "y"} | fields, "ann")


def finish(evaluation, labels="ab", said="aa", code="invalid_input", groups=None, **outputs):
    """End its job as the feeder would. A row whose answer is `!` has failed."""
    job = Job.objects.filter(uid=evaluation.uid)
    table = {
        "row": range(1, len(said) + 1),
        scoring.LABEL: list(labels),
        "label": [None if each == "!" else each for each in said],
        "error_code": pa.array([code if each == "!" else None for each in said], pa.string()),
        "error": [SECRET] * len(said),
    } | ({scoring.GROUP: groups} if groups else {})
    tables = iter([pa.table(table | outputs)])
    scoring.finish(evaluation, job.get(), None, tables, lambda: jobs.end(job, Job.Status.DONE))
    lifecycle.clean_up()
    return Evaluation.objects.get(pk=evaluation.pk)


def metrics_of(version):
    return {n: v for n, v in ModelVersion.objects.get(pk=version.pk).metrics.items() if "acc" in n}


def stored(folder):
    return sorted(path.name for path in folder.glob("*/*"))


def test_a_file_that_is_not_saved_leaves_only_its_metrics(version, tmp_path):
    evaluation = start(version)
    lifecycle.clean_up()
    assert stored(tmp_path) == ["rows"]
    finish(evaluation)
    jobs.fail(Job.objects.filter(uid=start(version, save_as="bad").uid), BadRequest("no column"))
    lifecycle.clean_up()
    assert (stored(tmp_path), Job.objects.count(), Dataset.objects.count()) == ([], 0, 0)
    assert [(e.status, e.error) for e in Evaluation.objects.all()] == [
        ("failed", "no column"),
        ("done", ""),
    ]
    assert metrics_of(version) == {"test/accuracy": 0.5}


@pytest.mark.parametrize("doomed", ["data set", "model"])
def test_a_kept_data_set_outlives_clean_ups_until_it_is_deleted(version, tmp_path, doomed):
    evaluation = finish(start(version, save_as="holdout"))
    Artifact.objects.update(created_at=timezone.now() - timedelta(days=400))
    claim_store(with_unknown_files=True)
    jobs.prune()
    assert collect()["artifacts"] == []
    assert stored(tmp_path) == ["results.parquet", "rows"]
    assert lifecycle.read_answers(evaluation).truth.tolist() == [0, 1]
    if doomed == "model":
        edits.delete_model(version.model)
    else:
        datasets.delete_dataset(evaluation.dataset)
        assert metrics_of(version) == {"holdout/accuracy": 0.5}
    assert (stored(tmp_path), Artifact.objects.count()) == ([], 0)


def test_a_running_evaluation_holds_its_version_and_data_set_until_it_is_deleted(version, tmp_path):
    evaluation = lifecycle.evaluate(version.snapshot(), dataset := keep(version), "ann")
    with pytest.raises(Conflict, match=f"needed by the {evaluation}"):
        edits.delete_version(version)
    with pytest.raises(Conflict, match=f"needed by the {evaluation}"):
        datasets.delete_dataset(dataset)
    lifecycle.delete_evaluation(evaluation)
    finish(lifecycle.evaluate(version.snapshot(), dataset, "ann"))
    edits.delete_version(version)
    assert stored(tmp_path) == ["rows"]


def test_a_name_always_stands_for_the_same_rows(version, tmp_path):
    first = keep(version, name="holdout")
    assert keep(version) == keep(version, name="holdout") == first
    assert [keep(version, text).name for text in (b"1", b"2")] == ["test", "test-2"]
    with pytest.raises(Conflict, match="holdout with other rows"):
        start(version, b"new", save_as="holdout")
    with pytest.raises(Conflict, match="holdout with other options"):
        keep(version, name="holdout", label="z")
    assert stored(tmp_path) == ["rows"] * 3


def test_metrics_of_other_rows_never_share_a_name(version):
    finish(start(version))
    other = finish(start(version, b"edited"), said="ab")
    assert other.prefix.startswith("test-")
    assert metrics_of(version) == {"test/accuracy": 0.5, f"{other.prefix}/accuracy": 1}


def test_the_latest_metrics_are_stored_but_never_over_a_user_s(version):
    first, second = finish(start(version)), finish(start(version), said="ab")
    assert metrics_of(version) == {"test/accuracy": 1}
    lifecycle.delete_evaluation(second)
    assert metrics_of(version) == {"test/accuracy": 0.5}
    set_metadata(version, VersionMetadata(metrics={"test/accuracy": 0.7}))
    third = finish(start(version), said="ba")
    assert third.report["notes"] == ["the version keeps its own test/accuracy"]
    for each in (third, first):
        lifecycle.delete_evaluation(each)
    assert ModelVersion.objects.get().metrics == {"test/accuracy": 0.7}


@pytest.mark.parametrize(("code", "is_reused"), [("invalid_input", True), ("model_error", False)])
def test_an_evaluation_is_found_again_unless_another_try_may_help(version, code, is_reused):
    asked = version.snapshot(), keep(version), "ann"
    first = lifecycle.find_or_evaluate(*asked)
    assert lifecycle.find_or_evaluate(*asked) == first
    finish(first, said="a!", code=code)
    assert (lifecycle.find_or_evaluate(*asked) == first) == is_reused


def test_the_rarest_values_of_a_split_share_a_group(version):
    values = [None, " ", "7", " 7", *map(str, range(100, 200))]
    groups = finish(start(version, by="g"), "a" * 104, "a" * 104, groups=values).report["groups"]
    assert len(groups) == MAX_GROUPS
    shown = [(group["value"], group["others"], group["rows"]) for group in groups]
    assert [*shown[:2], *shown[-2:]] == [("7", 0, 2), ("100", 0, 1), (None, 0, 2), (None, 53, 53)]


@pytest.mark.parametrize(
    ("labels", "said", "message"),
    [
        ("01", "ab", "classes, which are a, b; the column y has 0, 1. If .* option `classes`"),
        (["", " "], "ab", "the column y is empty in every row"),
        ("ab", "!!", "every row failed; row 1: <img"),
    ],
)
def test_a_file_with_nothing_to_judge_fails_with_the_cause(version, labels, said, message):
    with pytest.raises(BadRequest, match=message):
        finish(start(version), labels, said)


def test_only_a_manage_key_for_the_model_reaches_its_data(version):
    keep(version)
    body = {"version": 1, "dataset": "test"}
    for key in (Api("caller", "predict"), Api("other", models=["n"])):
        assert key("GET", "models/m/datasets").status_code == 403
        assert key("POST", "models/m/evaluations", body).status_code == 403
    api = Api()
    uid = api("POST", "models/m/evaluations", body).json()["id"]
    assert api("GET", f"jobs/{uid}").status_code == 404
    assert api("DELETE", f"models/m/evaluations/{uid}").status_code == 204
    assert not Job.objects.exists()


def test_the_admin_starts_one_and_hides_its_rows_from_a_viewer(version, admin_client, admin_user):
    pages = f"registeredmodel/{version.model_id}/evaluations"
    file = SimpleUploadedFile("test.csv", b"rows")
    form = {"version": 1, "file": file, "label": "y", "by": "g", "save_as": "holdout"}
    address = Admin(admin_client, None).post(f"{pages}/add", **form).redirect_chain[-1][0]
    assert (
        admin_client.get(f"/admin/inference/job/{Job.objects.get().pk}/change/").status_code == 404
    )
    finish(Evaluation.objects.get(), ["a", "b", SECRET, "a"], "aab!", groups=[SECRET] * 4)
    page = admin_client.get(address)
    assert [[n for n, _ in cells] for _, cells in page.context["matrix"]] == [
        [1, 0, 0],
        [1, 0, 0],
        [0, 1, 0],
    ]
    assert (page.text.count(html.escape(SECRET)), page.text.count(SECRET)) == (3, 0)
    for other in (pages, f"registeredmodel/{version.model_id}/versions"):
        assert "0.3333" in admin_client.get(f"/admin/registry/{other}/").text
    assert address in admin_client.get(f"/admin/registry/modelversion/{version.pk}/change/").text

    admin_user.is_superuser = False
    admin_user.save()
    admin_user.groups.add(Group.objects.get(name="viewer"))
    seen = admin_client.get(address).text
    assert "0.3333" in seen
    assert "secret" not in seen
    admin_user.groups.add(Group.objects.get(name="publisher"))
    Admin(admin_client, None).confirm(f"registeredmodel/{version.model_id}/datasets/holdout/delete")
    assert not Dataset.objects.exists()


@pytest.mark.parametrize(
    ("labels", "message", "remedy", "metric"),
    [
        (["0", "0.5", "0.75"], "risk_score may be a number", {"task": "regression"}, {"mae": 0}),
        (["1", "1", "2"], "the labels are 1, 2; list", {"classes": ["1", "2"]}, {"f1": 1}),
        (["-1", "-1", "1"], "the labels are -1, 1; list", {"classes": ["-1", "1"]}, {"f1": 1}),
    ],
)
def test_labels_that_only_happen_to_match_a_class_are_refused(
    version, labels, message, remedy, metric
):
    outputs = (TensorSpec("risk_score", "FP64", ()),)
    version.inspection = InspectionResult(Signature((TensorSpec("x", "FP32", ()),), outputs))
    version.save()
    scores = {"risk_score": [0, 0.5, 0.75]}
    with pytest.raises(BadRequest, match=message):
        finish(start(version), labels, "aaa", **scores)
    assert (
        finish(start(version, **remedy), labels, "aaa", **scores).metrics.items() >= metric.items()
    )


def test_a_logit_is_not_taken_for_a_regression(version):
    outputs = (TensorSpec("output", "FP64", ()),)
    version.inspection = InspectionResult(Signature((TensorSpec("x", "FP32", ()),), outputs))
    version.save()
    with pytest.raises(BadRequest, match="may be a number or the score of class 1"):
        finish(start(version), "01", "aa", output=[-2.5, 3.0])
    done = finish(start(version, task="classification"), "01", "aa", output=[-2.5, 3.0])
    assert done.metrics["accuracy"] == 1


def test_a_star_does_not_make_the_first_column_the_label(version):
    with pytest.raises(BadRequest, match="by: expected the name of one column"):
        start(version, by="*")
