"""Use by team and by key: how counts reach the database, and who sees them."""

import json
from collections import Counter
from datetime import timedelta

import pytest
import redis
from django.contrib.auth.models import Group, User
from django.utils import timezone

from batchline.store.telemetry.counters import add_counts, read_counts
from batchline.store.telemetry.usage import count_items, share_time
from inference.models import DailyUse, Job, UsageReceipt
from inference.usage import recording
from inference.usage.report import usage_report
from registry.auth.keys import create_key
from registry.models import RegisteredModel
from registry.teams.teams import create_team
from registry.versions import edits
from tests.registry.frontends import Api
from tests.support.processes import wait_until


@pytest.fixture
def ran(redis_client):
    """`ran(version, seconds, {key: items})` counts one run, as a worker does."""

    def count(version, seconds, items):
        counts = Counter()
        share_time(counts, items, seconds)
        for key, number in items.items():
            count_items(counts, key, number)
        add_counts(redis_client, {version: counts})

    return count


@pytest.fixture
def keys(ready, ran):
    """Two teams with a key and a model each, a model of none, and a key of all teams."""
    made = {"platform": create_key("platform", all_teams=True)[0].prefix}
    for name in ("fraud", "search"):
        team = create_team(name)
        RegisteredModel.objects.filter(pk=ready(f"{name}-model").model_id).update(team=team)
        made[name] = create_key(f"{name}-app", team=name)[0].prefix
    ready("open")
    ran("fraud-model@1", 4, {made["fraud"]: 30, made["platform"]: 10})
    ran("open@1", 2, {f"job-0123/{made['search']}": 5, "examples": 15})
    return made


def totals(report, kind, name):
    return [(use[name], use["items"], use["compute_seconds"]) for use in report[kind]]


def test_use_counts_for_the_keys_team_or_else_the_models(keys, cli, redis_client):
    report = json.loads(cli("usage", "--json"))
    assert totals(report, "teams", "team") == [
        ("fraud", 40, 4),
        (None, 15, 1.5),
        ("search", 5, 0.5),
    ]
    assert totals(report, "keys", "key") == [
        ("fraud-app", 30, 3),
        (None, 15, 1.5),
        ("platform", 10, 1),
        ("search-app", 5, 0.5),
    ]
    assert "fraud-app" in cli("usage")
    assert "fraud" not in cli("usage", "open")
    # Keys must not become labels of metrics.
    assert read_counts(redis_client) == {}


def test_a_team_sees_neither_other_teams_nor_their_keys(keys, client):
    report = Api(team="fraud")("GET", "usage").json()
    assert totals(report, "teams", "team") == [("fraud", 40, 4), (None, 15, 1.5)]
    assert [use["key"] for use in report["keys"]] == ["fraud-app", None, None]
    assert Api("b", team="search")("GET", "usage?model=fraud-model").status_code == 403
    limited = Api("c", all_teams=True, models=["open"])("GET", "usage").json()
    assert [use["team"] for use in limited["teams"]] == [None, "search"]
    user = User.objects.create_user("ann", is_staff=True)
    user.groups.set(Group.objects.filter(name__in=["viewer", "search"]))
    client.force_login(user)
    page = client.get("/admin/usage/").text
    assert ("search-app" in page, "fraud" in page, "platform" in page) == (True, False, False)


def test_stored_bytes_count_shared_files_once_and_jobs_by_their_key(ready, redis_client):
    version = ready()
    edits.edit_version(version, {}, trust_code=False, edited_by="ann", as_new=True)
    owner = create_key("app", team=create_team("fraud").name)[0].prefix
    for size in (100, 20):
        Job.objects.create(owner=owner, model_name="m", version_number=1, stored_bytes=size)
    report = usage_report()
    stored = {use["team"]: (use["stored_bytes"], use["job_bytes"]) for use in report["teams"]}
    assert stored == {None: (version.artifact.size, 0), "fraud": (120, 120)}
    assert [(use["key"], use["stored_bytes"]) for use in report["keys"]] == [("app", 120)]


def test_counts_are_added_once_even_if_redis_is_not_told_so(ran, monkeypatch):
    def away(*_):
        raise redis.ConnectionError

    ran("m@1", 1, {"": 3})
    with monkeypatch.context() as patch:
        patch.setattr(recording, "forget_usage", away)
        assert totals(usage_report(), "teams", "team") == [(None, 3, 1)]
    ran("m@2", 1, {"": 4})
    recording.record()
    assert totals(usage_report(), "teams", "team") == [(None, 7, 2)]


def test_a_pools_redis_is_read_too_and_one_that_is_away_holds_up_no_other(ran, settings, tmp_path):
    settings.BATCHLINE_POOL_REDIS_URLS = {"gpu": settings.BATCHLINE_REDIS_URL}
    settings.BATCHLINE_REDIS_URL = f"unix://{tmp_path}/none"
    ran("m@1", 1, {"": 3})
    assert wait_until(lambda: totals(usage_report(), "teams", "team")) == [(None, 3, 1)]


def test_totals_outlast_redis_and_can_be_read_for_any_days(ran, api, admin, settings, tmp_path):
    ran("m@1", 1, {"": 3})
    recording.record()
    settings.BATCHLINE_REDIS_URL = f"unix://{tmp_path}/none"
    day = timezone.now().date() - timedelta(40)
    DailyUse.objects.update(day=day)
    assert api("GET", "usage").json()["teams"] == []
    assert api("GET", f"usage?since={day}&until={day}").json()["teams"][0]["items"] == 3
    assert api("GET", "usage?until=0001-01-01").status_code == 200
    for query in ("since=9999-01-01", "until=yesterday"):
        assert api("GET", f"usage?{query}").status_code == 400
        assert "error" in admin.client.get(f"/admin/usage/?{query}").text
    UsageReceipt.objects.update(created_at=timezone.now() - timedelta(8))
    recording.prune()
    assert (DailyUse.objects.count(), UsageReceipt.objects.count()) == (1, 0)
