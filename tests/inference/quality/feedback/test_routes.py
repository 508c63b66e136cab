"""Who may send labels and see them, in the API and the admin."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.utils import timezone
from msgspec.structs import asdict, replace
from rest_framework.test import APIClient

from batchline.core.releases.policies import POLICIES
from batchline.core.request_ids import new_id
from inference.quality.feedback import labels, matching
from registry.auth.keys import create_key
from registry.models import Alias, AliasMove, Challenger
from tests.support.feedback import answer, classifier, quality, send

pytestmark = pytest.mark.usefixtures("store", "redis_client")


def api(name="key", **rights):
    return APIClient(headers={"Authorization": f"Bearer {create_key(name, **rights)[1]}"})


def post(client, *items, model="m"):
    return client.post(f"/api/v1/models/{model}/feedback", {"items": items}, format="json")


def test_each_item_has_its_own_result():
    version, id = classifier(), new_id()
    reply = post(
        api(),
        {"request_id": f"chatcmpl-{id.upper()}", "id": 0, "label": True},
        {"request_id": "mine", "label": 1},
        {"label": 1},
        {"id": "a", "label": None},
        {"id": "a", "label": [1]},
        {"id": "a", "label": "x" * 257},
        {"id": "a\0", "label": 1},
        {"id": "a", "lable": 1},
        7,
        {"id": "b", "label": 0.5},
    ).json()
    assert (reply["accepted"], reply["failed"]) == (2, 8)
    assert [item["status"] for item in reply["items"]] == ["ok", *["error"] * 8, "ok"]
    paths = [item["error"]["path"] for item in reply["items"][1:7]]
    assert paths == ["request_id", "request_id", "label", "label", "label", "id"]
    stored = version.model.labels.order_by("pk").values_list("request_id", "item_id", "value")
    assert [*stored] == [(id, "0", "true"), ("", "b", "0.5")]


def test_a_key_that_predicts_learns_nothing_of_the_log():
    version, client = classifier(), api()
    ids = [*answer(version, ["yes"]), new_id()]
    logged, other = (post(client, {"request_id": id, "label": 1}) for id in ids)
    assert logged.status_code == 200
    assert logged.json() == other.json()
    for method in (client.get, client.post):
        assert method("/api/v1/models/m/quality").status_code == 403
    quality(version)
    shown = api("manager", scope="manage").get("/api/v1/models/m/quality")
    assert shown.json()["labels"]["unmatched"] == 1
    assert ids[1] not in shown.text
    reader = api("reader", scope="manage", may_read_log=True)
    assert ids[1] in reader.get("/api/v1/models/m/quality").text


def test_a_request_fails_as_a_whole(monkeypatch):
    version, silent, client = classifier(), classifier("silent"), api()
    silent.config = replace(silent.config, log=None)
    silent.save()
    item = {"id": "a", "label": 1}
    assert post(api("limited", models=["silent"]), item).status_code == 403
    assert post(client, item, model="none").status_code == 404
    assert post(client).status_code == 400
    assert post(client, *[item] * 10_001).status_code == 413
    refused = post(client, item, model="silent")
    assert refused.status_code == 409
    assert "logs no predictions" in refused.text
    monkeypatch.setattr(labels, "MAX_LABELS", 1)
    assert [post(client, item).status_code for _ in range(2)] == [200, 200]
    assert post(client, {"id": "b", "label": 1}).status_code == 413
    assert version.model.labels.count() == 1


def test_the_pages_show_stored_metrics_and_labels_only_to_readers_of_the_log(client, monkeypatch):
    champion, canary, shadow = classifier(), classifier(), classifier()
    model, since = champion.model, timezone.now() - timedelta(hours=1)
    alias = Alias.objects.create(model=model, name="live", version=champion)
    for kind, version in (("canary", canary), ("shadow", shadow)):
        terms = asdict(POLICIES[kind]())
        Challenger.objects.create(alias=alias, kind=kind, version=version, terms=terms)
    move = {"kind": "canary", "status": "done", "finished_at": since, "challenger": 2}
    AliasMove.objects.create(model=model, alias="live", to_number=1, **move)
    ids = answer(champion, ["yes"] + ["no"] * 6) + answer(canary, ["yes"] + ["no"] * 2)
    answer(shadow, ["yes"] * 3 + ["no"] * 4, request_ids=ids[:7], source="shadow")
    send(champion, [*ids, new_id()], ["yes"] * 10 + ["<b>secret"])
    quality(champion)
    monkeypatch.delattr(matching.reader, "read")
    user = User.objects.create(username="viewer", is_staff=True)
    user.groups.add(Group.objects.get(name="viewer"))
    client.force_login(user)
    base = f"/admin/registry/registeredmodel/{model.pk}"
    for path in ("quality/", "quality/?by=day", "change/", "compare/"):
        text = client.get(f"{base}/{path}").text
        assert all(f">{each}<" in text for each in ("0.1429", "0.3333", "0.4286")), path
        assert "secret" not in text
    assert client.get(f"{base}/feedback/").status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="read_log"))
    assert "&lt;b&gt;secret" in client.get(f"{base}/quality/").text
