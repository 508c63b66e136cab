"""What holds for all the admin's pages. They are found by themselves, so a new one is covered."""

import html
import re
import threading
from collections import Counter
from urllib.parse import urljoin, urlsplit

import numpy as np
import pytest
from django.contrib import admin as site
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import resolve, reverse
from redis.connection import AbstractConnection

from batchline.core.data.items import Block, Items
from batchline.core.errors import ModelError
from batchline.core.releases.comparison import Evidence, Sample
from batchline.store.telemetry.counters import add_counts
from batchline.store.telemetry.experiment_counts import Pair, add_evidence
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from inference.models import Job
from registry.auth.keys import create_key
from registry.models import Alias, AliasMove, ApiKey, ModelVersion, RegisteredModel, Webhook
from registry.models.delivery import Delivery
from registry.releases import aliases, approvals, challengers
from registry.versions import publish
from registry.versions.tags import set_tags
from tests.support.models import tensor

MARKUP = "\"'></textarea></title><img src=x>"
SHOWN = "&lt;img src=x&gt;"
# The pages that must have some of the markup on them, or the test has shown nothing.
SHOW_USERS_TEXT = """
    index failures model_failures lookup model_compare try
    registry_registeredmodel_changelist registry_registeredmodel_change
    registry_modelversion_changelist registry_modelversion_change registry_modelversion_edit
    registry_alias_promote registry_aliasmove_changelist registry_aliasmove_change
    registry_apikey_changelist registry_apikey_change registry_apikey_revoke
    registry_delivery_changelist registry_delivery_change registry_webhook_changelist
    inference_job_changelist inference_job_change
"""


def log_failures(client, versions, text):
    noted = FailureBuffer()
    for at, version in enumerate(versions):
        noted.note(f"request{at}", version, text, {0: ModelError(text, text)})
    add_failures(client, noted.take())
    add_counts(client, {version: Counter({"items:model_error": 1}) for version in versions})


def job(name, text):
    fields = dict.fromkeys(["created_by", "input_name", "warning", "error"], text)
    return Job(model_name=name, version_number=1, options_json="{}", notes=[text], **fields)


def delivery(text):
    return Delivery(url=f"http://host/{text}", event=text, subject=text, body=text, status="failed")


def compare_on_markup(client, champion, challenger):
    def texts(indexes, text):
        return [Block(indexes, {MARKUP: np.array([text] * len(indexes), object)})]

    old, new = Items(2), Items(2)
    old.blocks, new.blocks = texts([0, 1], MARKUP), texts([0], f"not {MARKUP}")
    new.errors[1] = ModelError(MARKUP)
    evidence = Evidence(
        champion.inspection.caller_signature, [Sample("r", old.blocks, old, 1, new, 1)]
    )
    add_evidence(client, Pair(champion.uid, challenger.uid), evidence, 60_000)


@pytest.fixture
def markup_everywhere(ready, worker, onnx_file, redis_client):
    specs = [tensor(MARKUP, "STRING")]
    parameters = [{"name": "p", "type": "string", "choices": [MARKUP], "description": MARKUP}]
    first, second = (
        ready(
            signature={"inputs": specs, "outputs": specs, "parameters": parameters},
            translator={"name": "table", "options": {"labels": [MARKUP], "columns": [MARKUP]}},
            examples=[{"inputs": {MARKUP: MARKUP}}],
        )
        for _ in range(2)
    )
    first.model.set_description(MARKUP)
    for row in (first, first.model):
        set_tags(row, {"items": MARKUP})

    aliases.finish_move(aliases.request_move("m", "live", 2, MARKUP, reason=MARKUP), MARKUP)
    challengers.request_challenger("m", "live", "shadow", MARKUP, version=2, reason=MARKUP)
    worker.work()
    approvals.protect("m", "live", MARKUP, MARKUP)
    approvals.reject(aliases.request_move("m", "live", 2, "ann"), MARKUP, MARKUP)
    aliases.request_move("m", "live", 2, MARKUP, reason=MARKUP)
    AliasMove.objects.update(breaking=[MARKUP])
    compare_on_markup(redis_client, first, second)

    (onnx_file.parent / "\"'><img src=x>").touch()
    made = {"source": MARKUP, "created_by": MARKUP}
    _, failed = (
        publish.create_version("m", onnx_file.parent, first.config, **made) for _ in range(2)
    )
    publish.mark_failed(failed, MARKUP)
    create_key(MARKUP, owner=MARKUP)
    log_failures(redis_client, ["m@1"], MARKUP)
    job("m", MARKUP).save()
    Webhook.objects.create(name="hook", url=f"http://host/{MARKUP}", created_by=MARKUP)
    sent = delivery(MARKUP)
    sent.save()
    sent.attempts.create(started_at=sent.created_at, milliseconds=1, error=MARKUP)


def crawl(client):
    """Each page that links lead to from Home, with its view's name; a path with its first query."""
    waiting, seen = ["/admin/"], {"/admin/"}
    while waiting:
        url = waiting.pop()
        page = client.get(url, follow=True)
        assert page.status_code == 200, url
        if page.streaming:
            continue
        yield resolve(urlsplit(url).path).url_name, page.text
        for link in re.findall(r'<a [^>]*href="([^"]*)"', page.text):
            target = urljoin(url, html.unescape(link))
            if re.match("/admin/(?!auth/)", target) and urlsplit(target).path not in seen:
                seen.add(urlsplit(target).path)
                waiting.append(target)


def test_users_text_stays_text_on_every_page(admin, markup_everywhere):
    showing = set()
    for name, text in crawl(admin.client):
        assert "<img src=x" not in text, name
        if SHOWN in text:
            showing.add(name)
    assert set(SHOW_USERS_TEXT.split()) - showing == set()
    for path in ("lookup/?id=", "failures/?code=", "registry/registeredmodel/?q=", "?page="):
        assert "<img src=x" not in admin.client.get(f"/admin/{path}{MARKUP}").text


def grow(client, like, names):
    """For each name a model of ten versions, and a row in every other list."""
    models = RegisteredModel.objects.bulk_create(RegisteredModel(name=name) for name in names)
    same = {"artifact": like.artifact, "tags": {"a": "b"}}
    versions = ModelVersion.objects.bulk_create(
        ModelVersion(model=model, number=n, status="failed" if n == 10 else "ready", **same)
        for model in models
        for n in range(1, 11)
    )
    Alias.objects.bulk_create(Alias(model=v.model, name="live", version=v) for v in versions[::10])
    AliasMove.objects.bulk_create(
        AliasMove(model=model, alias="live", to_number=2, status=status)
        for each in models
        for model, status in ((each, "awaiting"), (like.model, "failed"))
    )
    ApiKey.objects.bulk_create(ApiKey(name=name, prefix=name) for name in names)
    Webhook.objects.bulk_create(Webhook(name=name) for name in names)
    Delivery.objects.bulk_create(map(delivery, names))
    Job.objects.bulk_create(job(name, "text") for name in names)
    log_failures(client, [f"{name}@1" for name in names], names[0])


def test_lists_make_as_many_queries_and_round_trips_with_1000_models_as_with_2(
    admin, api, ready, redis_client, monkeypatch
):
    first = ready("m")
    pages = [
        *(
            f"{row._meta.app_label}_{row._meta.model_name}_changelist"
            for row in site.site._registry
        ),
        *("index", "failures", "usage"),
    ]
    of_model = ["registry_registeredmodel_change", "model_failures"]
    routes = "models keys webhooks overview failures deliveries models/m/versions models/m/moves"
    routes += " usage"
    asked = [
        *((admin.client, reverse(f"admin:{name}")) for name in pages),
        *((admin.client, reverse(f"admin:{name}", args=[first.model_id])) for name in of_model),
        *((api.client, f"/api/v1/{route}") for route in routes.split()),
    ]
    trips, send = [], AbstractConnection.send_packed_command

    def counted(*args, **options):
        # Background threads, such as an earlier test's upkeep, talk to Redis at their own times.
        if threading.current_thread() is threading.main_thread():
            trips.append(1)
        return send(*args, **options)

    monkeypatch.setattr(AbstractConnection, "send_packed_command", counted)

    def cost(client, url):
        trips.clear()
        with CaptureQueriesContext(connection) as queries:
            assert client.get(url).status_code == 200, url
        return len(queries), len(trips)

    def count():
        # A key's use is written down now and then, and Redis must first learn the scripts.
        return {url: min(cost(client, url), cost(client, url)) for client, url in asked}

    grow(redis_client, first, ["one"])
    few = count()
    assert few[reverse("admin:index")][1] > 0
    grow(redis_client, first, [f"model{n}" for n in range(999)])
    assert ModelVersion.objects.count() > 10_000
    assert count() == few
    assert min(few["/admin/"]) > 0


@pytest.mark.parametrize("query", ["q=%00", "status__exact=%00", "pool=%00"])
def test_lists_refuse_a_query_that_postgresql_cannot_take(admin, ready, query):
    ready()
    for row in site.site._registry:
        if row._meta.app_label != "auth":
            url = reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_changelist")
            assert admin.client.get(f"{url}?{query}").status_code == 400, url
