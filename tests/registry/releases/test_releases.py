"""Signatures, history, webhooks, tags, lineage and collection."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone
from standardwebhooks import Webhook

from batchline.core.config.version_config import VersionConfig, parse_config
from batchline.core.errors import Conflict
from batchline.core.versions import InspectionResult, Version
from registry.artifacts import version_files
from registry.deliveries.sender import DeliverySender
from registry.models import Alias, AliasMove, Artifact, Delivery, ModelVersion
from registry.releases.compatibility import breaking_changes
from registry.signals import deleting
from tests.registry.frontends import Api, Refused
from tests.support.models import config, tensor
from tests.support.receiver import Receiver

X, Y = tensor("x", shape=[2]), tensor("y", shape=[2])
K = {"name": "k", "type": "integer"}


def version(**parts):
    signature = parse_config({"signature": {"inputs": [X], "outputs": [Y]} | parts}).signature
    return Version("", "m", 1, VersionConfig(), InspectionResult(signature))


@pytest.mark.parametrize(
    ("generous", "strict", "said"),
    [
        ({"inputs": [X | {"shape": [-1]}]}, {}, "the input x was FP32 of shape [-1]"),
        ({"inputs": [X, tensor("b", default=0)]}, {}, "the input b is gone"),
        ({"inputs": [X | {"optional": True}]}, {}, "the input x is now required"),
        ({}, {"inputs": [X | {"max": 9}]}, "the input x must now be at most 9"),
        ({}, {"outputs": [Y | {"shape": [-1]}]}, "the output y was FP32 of shape [2]"),
        ({}, {"outputs": [Y | {"optional": True}]}, "the output y may now be absent"),
        ({"outputs": [Y, tensor("z")]}, {}, "the output z is gone"),
        ({"parameters": [K]}, {}, "the parameter k is gone"),
        ({"parameters": [K]}, {"parameters": [K | {"min": 1}]}, "k must now be at least 1"),
        ({"parameters": [K | {"type": "number"}]}, {"parameters": [K]}, "of the type integer"),
        ({"any_parameters": True}, {}, "not declared are now refused"),
    ],
)
def test_narrowing_breaks_callers_and_widening_does_not(generous, strict, said):
    (change,) = breaking_changes(version(**generous), version(**strict))
    assert said in change
    assert breaking_changes(version(**strict), version(**generous)) == []


def test_a_new_required_input_and_a_new_order_break_callers():
    assert breaking_changes(version(), version(inputs=[tensor("b"), X])) == [
        "the inputs are now in the order b, x",
        "the input b is new and required",
    ]


def test_a_breaking_move_needs_an_override_and_its_rollback_does_not(api, cli, admin, ready):
    model = ready().model
    ready(**config("INT64", [2]))
    for frontend in (api, cli):
        with pytest.raises(Refused, match=r"break its callers: the input x was FP32.*output y"):
            frontend.set_alias("m", "live", 2)
    screen = admin.post(f"registeredmodel/{model.pk}/move", alias="live", version=2)
    assert "The input x was FP32" in screen.text
    assert AliasMove.objects.count() == 1
    assert cli("alias", "set", "m", "live", 2, "--allow-breaking") == "m@2\n"
    assert len(api("GET", "models/m/moves").json()["results"][0]["breaking"]) == 2
    assert cli("alias", "rollback", "m", "live") == "m@1\n"


def test_a_move_can_expect_the_current_version(cli, ready):
    ready(), ready()
    for expected, said in ((2, "is at version 1, where version 2"), (0, "no such alias was")):
        with pytest.raises(Refused, match=said):
            cli("alias", "set", "m", "live", 2, "--expect", expected)
    assert cli("alias", "set", "m", "live", 2, "--expect", 1) == "m@2\n"


def test_history_tells_what_was_live_and_cannot_be_changed(api, cli, admin, ready):
    model = ready().model
    ready()
    api.set_alias("m", "live", 2)
    cli("alias", "remove", "m", "live")
    for day, move in enumerate(AliasMove.objects.order_by("pk"), 2):
        AliasMove.objects.filter(pk=move.pk).update(finished_at=datetime(2020, 1, day, tzinfo=UTC))
    for day, numbers in enumerate([[], [1], [2], []], 1):
        at = f"2020-01-0{day}T12:00:00"
        listed = api("GET", f"models/m/aliases?at={at}Z").json()["results"]
        assert [alias["version"] for alias in listed] == numbers
        assert json.loads(cli("alias", "list", "m", "--at", at, "--json")) == listed
        page = admin.client.get(f"/admin/registry/registeredmodel/{model.pk}/at/?at={at}").text
        assert [n for n in (1, 2) if f"<td>m@{n}</td>" in page] == numbers
    for change in (move.save, move.delete):
        with pytest.raises(Conflict):
            change()


def test_a_deleted_models_history_is_kept_and_says_who_ended_it(api, cli, admin, ready):
    ready(), ready(), ready("other")
    cli("alias", "set", "m", "live", 2, "--reason", "<b>better</b>")
    before = api("GET", "models/m/moves").json()["results"]
    assert api("DELETE", "models/m").status_code == 204
    last, *kept = archived = api("GET", "models/m/moves?deleted=true").json()["results"]
    assert kept == before
    assert (last["summary"], last["requested_by"]) == ("removed from 2", "key:manager")
    assert json.loads(cli("alias", "history", "m", "live", "--deleted", "--json")) == archived
    assert "&lt;b&gt;better" in admin.client.get("/admin/registry/archivedmove/").text
    removal = admin.client.post(f"/admin/registry/archivedmove/{last['id']}/delete/", {"post": "y"})
    assert removal.status_code == 403
    assert Api("narrow", models=["other"])("GET", "models/m/moves?deleted=1").status_code == 403
    ready()
    assert [move["summary"] for move in api("GET", "models/m/moves").json()["results"]] == [
        "set to 3"
    ]


def test_what_was_live_is_told_when_a_workers_clock_ran_ahead(api, cli, ready):
    ready()
    cli("alias", "protect", "m", "live")
    AliasMove.objects.filter(kind="protect").update(finished_at=datetime(2020, 1, 1, tzinfo=UTC))
    assert api("GET", "models/m/aliases?at=2020-01-02T00:00:00Z").json()["results"] == []


def test_a_webhook_is_posted_and_signed(api, ready, settings):
    ready(), ready()
    with Receiver() as receiver:
        settings.BATCHLINE_CALLBACK_URLS = [receiver.url]
        secret = api("POST", "webhooks", {"name": "all", "url": receiver.url}).json()["secret"]
        moved = api("PUT", "models/m/aliases/live", {"version": 2, "reason": "é"}).json()
        api("DELETE", "models/m")
        delivery_sender = DeliverySender()
        while delivery_sender.deliver():
            pass
    checked = [Webhook(secret).verify(m.body, m.headers) for m in receiver.messages]
    first, second = sorted(checked, key=lambda message: message["data"]["id"])
    assert (first["type"], first["data"]) == ("move.done", moved)
    assert (second["type"], second["data"]["summary"]) == ("move.done", "removed from 2")


def test_webhooks_hear_of_their_models_moves(api, cli, admin, ready, worker, settings):
    with pytest.raises(Refused, match="BATCHLINE_CALLBACK_URLS"):
        cli("webhook", "add", "all", "http://hooks.test/all")
    settings.BATCHLINE_CALLBACK_URLS = ["http://hooks.test"]
    cli("webhook", "add", "all", "http://hooks.test/all")
    admin.post("webhook/add", name="other", url="http://hooks.test/other", models="other")
    ready(), ready()
    api.set_alias("m", "live", 2)
    worker.gate_error = "no"
    api("POST", "models/m/aliases/live/rollback")
    assert api("DELETE", "webhooks/all").status_code == 204
    api("DELETE", "models/m/aliases/live")
    assert set(Delivery.objects.values_list("url", flat=True)) == {"http://hooks.test/all"}
    sent = [json.loads(delivery.body) for delivery in Delivery.objects.order_by("pk")]
    heard = [(message["type"], message["data"]["version"]) for message in sent]
    assert heard == [("move.done", 1), ("move.done", 2), ("move.failed", 1)]


def test_tags_are_merged_and_filter_lists(api, cli, ready):
    ready(), ready(), ready("other")
    cli("model", "edit", "m", "--tag", "team=a", "--tag", "1=true", "--description", "ours")
    changed = api("PATCH", "models/m", {"tags": {"team": None, "pii": ""}}).json()
    assert (changed["tags"], changed["description"]) == ({"1": "true", "pii": ""}, "ours")
    for query, names in (("tag=1=true&tag=pii", ["m"]), ("tag=1=1", [])):
        assert [row["name"] for row in api("GET", f"models?{query}").json()["results"]] == names
    assert cli("version", "edit", "m", 1, "--tag", "data=may") == "m@1\n"
    listed = json.loads(cli("version", "list", "m", "--tag", "data", "--json"))
    assert [row["version"] for row in listed] == [1]
    assert api("PATCH", "models/m", {"tags": {"a b": ""}}).status_code == 400


def test_a_version_made_from_another_knows_its_parent(api, cli, ready, tmp_path):
    first, _ = ready(), ready("tuned")
    (changes := tmp_path / "c.yaml").write_text("batching: {max_items: 3}")
    assert cli("version", "edit", "m", 1, "--config", changes, "--new") == "m@2\n"
    second = ModelVersion.objects.get(number=2)
    assert (second.config.batching.max_items, second.artifact) == (3, first.artifact)
    assert api("PATCH", "models/tuned/versions/1", {"parent": "m"}).json()["parent"] == "m@1"
    shown = json.loads(cli("version", "show", "m", 1, "--json"))
    assert shown["lineage"]["children"] == ["tuned@1", "m@2"]
    assert "\nparent: m@1\n" in cli("version", "show", "m", 2)
    assert api("PATCH", "models/m/versions/1", {"parent": "m@2"}).status_code == 400


def test_keys_are_listed_and_limited_from_the_cli(cli):
    token = cli.create_key("shop", rate=5, expires="2999-01-01", owner="ann")
    cli("key", "edit", "shop", "--model", "m", "--lift", "expiry")
    (key,) = json.loads(listed := cli("key", "list", "--json"))
    assert (key["models"], key["rate"], key["expires_at"], key["owner"]) == (["m"], 5, None, "ann")
    assert token not in listed + cli("key", "list")


def test_whatever_says_that_it_needs_a_version_keeps_it(cli, ready):
    def needs(number, **_):
        return ["the job 7"] if number in (2, None) else []

    ready(), ready(), ready()
    deleting.connect(needs)
    try:
        for command in (("version", "delete", "m", 2), ("model", "delete", "m", "--yes")):
            with pytest.raises(Refused, match="needed by the job 7"):
                cli(*command)
        cli("version", "delete", "m", 3)
    finally:
        deleting.disconnect(needs)
    assert Alias.objects.get().model.versions.count() == 2


def test_collecting_spares_what_is_used_recent_or_not_ours(
    api, cli, admin, ready, store, onnx_file
):
    used, lost = ready().artifact, version_files.store_folder(onnx_file.parent)
    for folder in ("a" * 32, "b" * 32, "jobs"):
        (store / folder / "sub").mkdir(parents=True)
        (store / folder / "sub/file").write_text("12345")
    for path in store.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    Artifact.objects.update(created_at=timezone.now() - timedelta(days=2))
    # Two uploads in progress: one is writing its second file, the other has yet to get its version.
    (store / ("b" * 32) / "second").touch()
    fresh = version_files.store_folder(onnx_file.parent)
    listed = api("POST", "artifacts/collect", {"dry_run": True}).json()
    assert {row["folder"] for row in listed["artifacts"]} == {lost.uid, "a" * 32}
    assert listed["size"] == lost.size + 5
    assert lost.uid in admin.client.get("/admin/registry/unused-files/").text
    assert json.loads(cli("collect", "--json")) == listed["artifacts"]
    left = {path.name for path in store.iterdir()}
    assert left == {used.uid, fresh.uid, "b" * 32, "jobs", "owner.json"}
    assert set(Artifact.objects.all()) == {used, fresh}
