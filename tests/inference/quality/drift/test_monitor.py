"""What is recorded, announced and shown of a version's drift, from a log without traffic."""

import json
from datetime import timedelta

import numpy as np
import pytest
from django.contrib.auth.models import Permission, User
from django.urls import reverse
from django.utils import timezone

from batchline.client.example.sampling import sample_example
from batchline.core.errors import Conflict, InvalidInput
from inference.models import DriftWatch
from inference.observability.metrics import exposition
from inference.observability.overview import overview
from inference.quality.drift import monitor, report, watch
from registry.auth.keys import create_key
from registry.models import Alias, Delivery, Webhook
from registry.versions.samples import add_sample
from tests.support.prediction_log import bare_version, log_items

SIGNATURE = {
    "inputs": [
        {"name": "rate", "datatype": "BOOL", "shape": []},
        {"name": "city", "datatype": "STRING", "shape": [], "nullable": True},
    ],
    "outputs": [{"name": "y", "datatype": "FP64", "shape": []}],
}
N = 4000


def rows(rate=0.5, city="Oslo", count=N):
    return {"rate": np.arange(count) < rate * count, "city": ["<b>Bergen", city] * (count // 2)}


@pytest.fixture
def version(settings, tmp_path, db, redis_client):
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": tmp_path / "store"}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    version = bare_version("m", SIGNATURE)
    add_sample(version, sample_example(rows(), None, keep_rows=True))
    Webhook.objects.create(name="hook", url="http://hooks.example.com/")
    Webhook.objects.create(name="other", url="http://hooks.example.com/", model_names=["other"])
    return version


def log(version, inputs, **fields):
    log_items(version, inputs, {"y": np.zeros(len(inputs["rate"]))}, **fields)


def check(version, inputs, hours_later=2):
    """Make these rows the whole log, check it, and return the events that are then announced."""
    version.log_files.all().delete()
    log(version, inputs)
    for state in DriftWatch.objects.all():
        state.due_at = timezone.now()
        state.announced_at = state.announced_at and state.announced_at - timedelta(
            hours=hours_later
        )
        state.save()
    before = Delivery.objects.count()
    monitor.check_next()
    return list(Delivery.objects.order_by("pk").values_list("event", flat=True))[before:]


def problems():
    return [problem["message"] for problem in overview()["problems"] if problem["kind"] == "drift"]


def test_a_change_is_announced_once_and_does_not_flap_around_the_threshold(version):
    assert check(version, rows()) == problems() == []
    assert check(version, rows(0.61)) == ["drift.detected"]
    for rate in (0.61, 0.59, 0.61, 0.58):
        assert check(version, rows(rate)) == []
        assert problems() == ["version 1 has drifted in rate"]
        assert report.measure(version)["drifted"]
    # Too few rows are no news.
    assert check(version, rows(count=10)) == []
    assert check(version, rows(0.55)) == ["drift.resolved"]
    assert check(version, rows(0.59)) == problems() == []


def test_another_column_is_news_but_not_within_the_hour(version):
    assert check(version, rows(0.9)) == ["drift.detected"]
    assert check(version, rows(0.9, "Secret"), hours_later=0) == []
    assert check(version, rows(0.9, "Secret")) == ["drift.detected"]
    body = Delivery.objects.latest("pk").body
    assert [column["name"] for column in json.loads(body)["data"]["columns"]] == ["rate", "city"]
    assert not any(value in body for value in ("Secret", "Bergen"))


def test_one_process_checks_at_a_time_and_a_check_that_is_outdated_is_discarded(
    version, monkeypatch
):
    log(version, rows(0.9))
    calls = []

    def measure(*args, **options):
        calls.append(found := report.measure(*args, **options))
        monitor.check_next()
        report.ignore_columns(version, ["rate"])
        return found

    with monkeypatch.context() as patch:
        patch.setattr(monitor, "measure", measure)
        monitor.check_next()
    monitor.check_next()
    assert [found["drifted"] for found in calls] == [True]
    assert (Delivery.objects.count(), monitor.last_report(version)["status"]) == (0, "stable")


def test_no_value_outlasts_the_log(version):
    check(version, rows(city="Secret"))
    assert "Secret" in str(monitor.last_report(version))
    version.log_files.all().delete()
    DriftWatch.objects.update(due_at=timezone.now())
    monitor.check_next()
    assert (monitor.last_report(version), problems()) == (None, [])


def test_the_period_is_a_day_or_else_a_week_and_invalid_items_are_no_gaps(version):
    now = timezone.now()
    log(version, rows(0.9), at=now - timedelta(days=10))
    found = report.measure(version)
    assert (found["status"], found["rows"]) == ("too_few_rows", 0)
    assert "too few rows to tell" in found["notes"][0]
    assert "batchline reference set m@1 FILE" in found["notes"][1]
    assert report.measure(version, since=now - timedelta(days=11))["drifted"]
    log(version, rows(0.1), at=now - timedelta(days=3))
    assert report.measure(version)["drifted"]
    log(version, rows())
    log_items(version, {}, {"y": np.zeros(N)}, errors=dict.fromkeys(range(N), InvalidInput("bad")))
    found = report.measure(version)
    assert (found["status"], found["rows"]) == ("stable", N)


def test_a_version_without_a_reference_says_what_to_run(version):
    log(bare := bare_version("bare", SIGNATURE), rows())
    monitor.check_next()
    assert DriftWatch.objects.get().due_at < timezone.now() + timedelta(minutes=9)
    with pytest.raises(Conflict, match="batchline reference set bare@1 FILE"):
        report.measure(bare)


def test_prometheus_has_a_bounded_number_of_scores_for_those_who_may_see_the_model(version):
    wide = bare_version("wide", {"inputs": [{"name": "x", "datatype": "FP64", "shape": [80]}]})
    values = np.random.default_rng(0).normal(size=(200, 80))
    add_sample(wide, sample_example(values, None, keep_rows=True))
    check(version, rows(0.75))
    log_items(wide, {"x": values + 3}, {})
    monitor.check_next()
    text = exposition(lambda model: True).decode()
    assert 'batchline_drift_score{column="rate",model="m",version="1"} 0.5236' in text
    assert 'batchline_drift_columns{model="wide",version="1"} 80.0' in text
    assert text.count('batchline_drift_score{column="x[') == monitor.MAX_SERIES
    assert 'model="m"' not in exposition(lambda model: model == "wide").decode()


@pytest.mark.parametrize(
    ("permission", "seen"),
    [
        ("view_modelversion", []),
        ("change_modelversion", ["&lt;b&gt;Bergen"]),
        ("read_log", ["&lt;b&gt;Bergen", "Secret"]),
    ],
)
def test_all_see_scores_but_values_need_a_permission(version, client, permission, seen):
    check(version, rows(city="Secret"))
    user = User.objects.create(username="ann", is_staff=True)
    names = ["view_registeredmodel", permission]
    user.user_permissions.set(Permission.objects.filter(codename__in=names))
    client.force_login(user)
    url = reverse("admin:model_drift", args=[version.model_id])
    assert url in client.get("/admin/").text
    page = client.get(url, {"column": "city"}).text
    assert f"{watch.history(version, 'city')[0]['score']:.2f}" in page
    assert "Score of city" in page
    assert [text for text in ("&lt;b&gt;Bergen", "<b>Bergen", "Secret") if text in page] == seen
    reply = client.post(reverse("admin:ignore_drift", args=[version.pk]), {"ignore": "city"})
    may_change = permission == "change_modelversion"
    assert reply.status_code == (302 if may_change else 403)
    assert report.measure(version)["drifted"] != may_change


@pytest.mark.parametrize("may_read_log", [False, True])
def test_a_key_learns_new_values_only_if_it_may_read_the_log(version, client, may_read_log):
    log(version, rows(city="Secret"))
    token = create_key("key", scope="manage", may_read_log=may_read_log)[1]
    url, headers = "/api/v1/models/m/versions/1/drift", {"Authorization": f"Bearer {token}"}
    assert "Bergen" not in client.get(url, headers=headers).text
    text = client.get(url, {"details": "true"}, headers=headers).text
    assert ("Bergen" in text, "Secret" in text) == (True, may_read_log)


def test_the_distributions_give_away_no_single_row(version, client):
    log(version, rows(count=2))
    headers = {"Authorization": f"Bearer {create_key('key', scope='manage')[1]}"}
    url = "/api/v1/models/m/versions/1/drift?details=true"
    assert "distribution" not in client.get(url, headers=headers).text
    assert client.get(f"{url}&since=2020-01-01T00:00:00Z", headers=headers).status_code == 403
    monitor.check_next()
    client.force_login(User.objects.create_superuser("ann"))
    page = client.get(reverse("admin:model_drift", args=[version.model_id]))
    assert "too few rows to draw" in page.text


def test_a_version_that_serves_no_more_is_no_news_as_its_rows_age(version):
    assert check(version, rows()) == []
    version.log_files.all().delete()
    log(version, rows(0.9), at=timezone.now() - timedelta(days=5))
    DriftWatch.objects.update(due_at=timezone.now())
    monitor.check_next()
    assert monitor.last_report(version)["drifted"]
    assert (Delivery.objects.count(), problems()) == (0, [])
    Alias.objects.create(model=version.model, name="live", version=version)
    assert problems() == ["version 1 has drifted in rate"]
    assert check(version, rows(0.9)) == ["drift.detected"]
