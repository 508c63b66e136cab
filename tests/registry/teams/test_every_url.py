"""Walks every URL pattern as a member and a key of one team, with the ids of another's things.

A new pattern is walked too. If it has a new kind of parameter, give that a value in `things`.
"""

import json
import re
from collections import Counter

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.urls import URLResolver, get_resolver

from batchline.core.errors import ModelError
from batchline.store.telemetry.counters import add_counts
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from inference.models import Job
from registry.auth.keys import create_key
from registry.models import (
    ApiKey,
    ArchivedMove,
    Artifact,
    Dataset,
    Delivery,
    Evaluation,
    Requirement,
    Webhook,
)
from registry.versions import edits
from registry.versions.lineage import set_parent
from tests.support.urls import path_matching

# In the name of each of their things, so no list may have it.
MARK = "hush"
REQUEST = "0123456789abcdef"
# These show nothing of a model, or end the session.
SKIPPED = re.compile(r"/admin/(logout|jsi18n|r)/")
# Using the site changes these.
BUSY = {"session", "formpost", "unannouncedchange", "apikey"}


@pytest.fixture
def things(owned, pipeline, teams, redis_client):
    """One of everything that belongs to the team `theirs`, by its place in a URL."""
    shared = owned("common", "")
    pipeline("hush-pipeline", "theirs", "common")
    edits.delete_model(owned("hush-deleted", "theirs").model)
    version = owned(MARK, "theirs")
    model = version.model
    second = owned(MARK, "theirs", pool="hush-pool")
    set_parent(second, str(shared))
    edits.edit_model(model, "hush", {"hush": "hush"}, ["hush/other-name"])
    key = create_key("hush-key", team="theirs")[0]
    file = Artifact.objects.create(digest="0", size=0, files=[])
    rows = {"file_name": "hush.csv", "options_json": "{}"}
    dataset = Dataset.objects.create(model=model, name="hush-rows", artifact=file, **rows)
    evaluation = Evaluation.objects.create(version=version, dataset=dataset, prefix=MARK, **rows)
    terms = json.dumps({"dataset": dataset.name, "metric": "mae", "max": 1})
    required = Requirement.objects.create(model=model, alias="x", dataset=dataset, terms_json=terms)
    job = Job.objects.create(
        owner=key.prefix, model_name=MARK, version_number=1, options_json="{}", status="done"
    )
    user = User.objects.create_user("hush-user")
    user.groups.add(teams[1])
    webhook = Webhook.objects.create(name="hush-hook", url="https://hush.invalid/")
    delivery = Delivery.objects.create(url=webhook.url, subject=MARK, status="failed", body=MARK)
    failures = FailureBuffer()
    failures.note(REQUEST, str(version), key.prefix, {0: ModelError("hush")})
    add_failures(redis_client, failures.take())
    add_counts(redis_client, {str(version): Counter({"items:ok": 1})})
    tables = [model, version, model.aliases.get(), model.moves.get(), required, job, key, user]
    tables += [webhook, delivery, ArchivedMove.objects.first()]
    return {
        **dict.fromkeys(["model", "name", "ref"], MARK),
        **dict.fromkeys(["number", "version", "champion", "id"], 1),
        **{row._meta.model_name: row.pk for row in tables},
        "group": teams[1].pk,
        "challenger": 2,
        "alias_name": "live",
        "kind": "shadow",
        "uid": evaluation.uid,
        "url": "nothing",
        "pool": "default",
        "app_label": "registry",
        "content_type_id": 1,
        "evaluations/": evaluation.uid,
        "datasets/": dataset.name,
        "jobs/": job.uid,
        "lookup/": REQUEST,
        "requests/": REQUEST,
        "deliveries/": delivery.uid,
        "webhooks/": webhook.name,
        "keys/": key.name,
        "teams/": "theirs",
    }


def patterns(resolver=None, above=""):
    for each in (resolver or get_resolver()).url_patterns:
        regex = above + each.pattern.regex.pattern
        yield from patterns(each, regex) if isinstance(each, URLResolver) else [(regex, each)]


def address(regex, things):
    """Return a path that the pattern matches, and whether it names one of their things."""
    filled = set()

    def value(name, path):
        filled.add(name)
        before = path.rstrip("/").rpartition("/")[2]
        if name in ("pk", "object_id") or before == "user":
            return things.get(before, 1) if before.isdecimal() else things[before]
        return things.get(f"{before}/") or things["alias_name" if name == "alias" else name]

    return "/" + path_matching(regex, value), bool(filled - {"url", "app_label", "pool"})


def requests(things, prefixes):
    """Yield each method and path, and whether the path names one of their things."""
    for regex, pattern in patterns():
        path, named = address(regex, things)
        if path.startswith(prefixes) and not SKIPPED.match(path):
            methods = getattr(pattern.callback, "actions", ["get", "post"])
            yield from ((method.upper(), path, named) for method in methods if method != "head")


def stored():
    tables = [table for table in apps.get_models() if table._meta.model_name not in BUSY]
    keys = ApiKey.objects.order_by("pk").values("name", "digest", "team", "revoked_at")
    return [list(table.objects.order_by("pk").values()) for table in tables] + [list(keys)]


def text(reply):
    return reply.getvalue().decode(errors="replace")


def test_no_page_shows_or_changes_another_teams_things(things, member):
    outsider, insider = member("ours").client, member("theirs").client
    before, shown_inside = stored(), set()
    for method, path, named in requests(things, "/admin/"):
        fields = {"post": "yes", "alias": "other", "version": 1} if method == "POST" else {}
        reply = getattr(outsider, method.lower())(path, fields)
        if named:
            # Django sends the user home, with a message, for a row that does not exist.
            gone = reply.status_code == 302 and reply.url in ("/admin/", f"{path}change/")
            is_list = reply.status_code == 302 and reply.url.endswith("/archivedmove/")
            assert reply.status_code in (403, 404) or gone or is_list, (method, path)
        else:
            assert reply.status_code < 500, (method, path)
            assert MARK not in text(reply), (method, path)
        if method == "GET" and not named and MARK in text(insider.get(path)):
            shown_inside.add(path.split("/")[-2])
    assert stored() == before
    lists = {"admin", "failures", "registeredmodel", "modelversion", "alias", "aliasmove", "add"}
    assert shown_inside >= lists | {"archivedmove", "apikey", "job"}


def test_no_search_or_form_finds_another_teams_things(things, member):
    outsider, insider = member("ours").client, member("theirs").client
    common = apps.get_model("registry.ModelVersion").objects.get(model__name="common")
    job = Job.objects.get()
    autocomplete = "app_label=registry&model_name=modelversion&field_name=model"
    for path in (
        *(f"/admin/registry/{rows}/?q=hus" for rows in ("registeredmodel", "alias", "apikey")),
        f"/admin/registry/modelversion/?model__id__exact={things['registeredmodel']}",
        f"/admin/registry/modelversion/{common.pk}/change/",
        f"/admin/registry/registeredmodel/{common.model_id}/change/",
        f"/admin/autocomplete/?{autocomplete}",
        f"/admin/lookup/?id={REQUEST}",
        f"/admin/lookup/?id={job.uid}",
        f"/admin/lookup/?id={ApiKey.objects.get().prefix}",
        f"/admin/inference/job/add/?from={job.pk}",
    ):
        assert MARK in text(insider.get(path, follow=True)), path
        assert MARK not in text(outsider.get(path, follow=True)), path

    upload = f"/admin/registry/modelversion/add/?name={MARK}&from=2"
    assert "hush-pool" in text(insider.get(upload))
    assert "hush-pool" not in text(outsider.get(upload))
    guess = {"name": "k", "scope": "predict", "models": "hushx"}
    assert "Did you mean" in text(insider.post("/admin/registry/apikey/add/", guess))
    assert "Did you mean" not in text(outsider.post("/admin/registry/apikey/add/", guess))
    assert insider.get(f"/api/schema/?model={MARK}").status_code == 200
    assert outsider.get(f"/api/schema/?model={MARK}").status_code == 403
    assert outsider.post("/admin/try/common/run/", {"version": MARK}).status_code == 404
    started = outsider.post("/admin/inference/job/add/", {"model": MARK, "format": "csv"})
    assert "belongs to another team" in text(started)


@pytest.mark.parametrize("team", ["ours", None])
def test_no_management_route_shows_or_changes_another_teams_things(things, key, team):
    outsider, insider = key(team), key("theirs")
    before, shown_inside = stored(), set()
    for regex, pattern in patterns():
        path, named = address(regex, things)
        route = path.removeprefix("/api/v1/")
        for method in sorted(set(getattr(pattern.callback, "actions", ())) - {"head"}):
            reply = outsider(method.upper(), route, {"name": MARK} if method != "get" else None)
            if named:
                by_id = route.startswith(("jobs/", "lookup/"))
                assert reply.status_code == (404 if by_id else 403), (method, path)
            elif method == "get":
                assert reply.status_code < 500, path
                assert MARK not in text(reply), path
                if MARK in text(insider("GET", route)):
                    shown_inside.add(route)
    # A key may have any name.
    ApiKey.objects.filter(name=MARK).delete()
    assert stored() == before
    assert shown_inside >= {"models", "keys", "teams", "failures", "overview"}
