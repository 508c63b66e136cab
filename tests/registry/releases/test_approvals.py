"""Tests protected aliases: who counts as a second person, and that approval cannot be bypassed."""

import json
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, User
from django.test import Client
from django.utils import timezone

from registry.models import Alias, AliasMove
from registry.releases import aliases, approvals
from tests.registry.frontends import Admin, Api, Refused, agreement


def live():
    return Alias.objects.get(name="live").version.number


def newest():
    return AliasMove.objects.latest("pk")


def decide(api, verdict, move=None, **body):
    return api("POST", f"models/m/moves/{(move or newest()).pk}/{verdict}", body)


def person(name):
    return Api(name, owner=name, may_approve=True)


@pytest.fixture(autouse=True)
def protected(store, ready):
    ready(), ready(), ready()
    approvals.protect("m", "live", "root")


@pytest.fixture
def ann():
    return person("ann")


@pytest.fixture
def bob():
    return person("bob")


@pytest.fixture
def member(worker):
    def log_in(name, *groups):
        user = User.objects.create_user(name, is_staff=True)
        user.groups.set(Group.objects.filter(name__in=groups))
        client = Client()
        client.force_login(user)
        return Admin(client, worker)

    return log_in


def test_a_move_waits_for_a_second_person(ann, bob, worker):
    reply = ann("PUT", "models/m/aliases/live", {"version": 2, "reason": "better"})
    worker.work()
    assert (reply.status_code, reply.json()["status"], live()) == (202, "awaiting", 1)
    assert decide(ann, "approve").status_code == 403
    assert decide(Api("plain", owner="carl"), "approve").status_code == 403
    assert decide(bob, "approve", comment="fine").status_code == 200
    seen = ann.client.get(reply["Location"]).json()
    fields = ("status", "reason", "requested_by", "decided_by", "comment")
    assert [seen[field] for field in fields] == ["done", "better", "key:ann", "key:bob", "fine"]
    assert live() == 2
    assert decide(bob, "approve").status_code == 409


def test_another_key_user_or_command_of_ones_own_is_no_second_person(ann, member, cli, monkeypatch):
    ann.set_alias("m", "live", 2)
    token = ann.create_key("second", scope="manage", may_approve=True)
    ann.revoke_key("ann")
    ann.client = Client(headers={"Authorization": f"Bearer {token}"})
    assert "someone else must approve" in decide(ann, "approve").text
    assert ann("POST", "keys", {"name": "third", "owner": "bob"}).status_code == 400
    with pytest.raises(Refused, match="someone else must approve"):
        member("Ann", "approver").confirm(f"aliasmove/{newest().pk}/change", verdict="Approve")
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    with pytest.raises(Refused, match="someone else must approve"):
        cli("alias", "approve", "m", newest().pk)
    monkeypatch.setattr("getpass.getuser", lambda: "bob")
    assert cli("alias", "approve", "m", newest().pk) == "m@2\n"


def test_a_key_of_nobody_cannot_ask_and_none_grants_a_right_it_lacks(api):
    with pytest.raises(Refused, match="has no owner"):
        api.set_alias("m", "live", 2)
    with pytest.raises(Refused, match="no right to approve"):
        Api("plain", owner="carl").create_key("k", scope="manage", may_approve=True)


def test_removing_deleting_and_unprotecting_are_no_way_around(ann, bob):
    assert "is protected" in ann("DELETE", "models/m/aliases/live").text
    assert "the protected alias live" in ann("DELETE", "models/m").text
    assert ann("POST", "models/m/aliases/live/unprotect").status_code == 202
    assert decide(ann, "approve").status_code == 403
    assert ann("GET", "models/m/aliases/live").json()["protected"]
    assert decide(bob, "approve").status_code == 200
    assert ann("PUT", "models/m/aliases/live", {"version": 2}).status_code == 200


def test_registering_with_an_alias_waits_too(cli, onnx_file):
    with pytest.raises(Refused, match="awaits a second person"):
        cli("alias", "set", "m", "live", 2)
    with pytest.raises(Refused, match="awaits a second person"):
        cli("register", "m", onnx_file, "--alias", "live")
    assert (newest().to_number, newest().status, live()) == (4, "awaiting", 1)


@pytest.mark.parametrize(("kind", "status"), [("canary", "awaiting"), ("shadow", "pending")])
def test_a_canary_needs_approval_and_a_shadow_does_not(kind, status):
    move = aliases.request_trial("m", "live", kind=kind, challenger=2, requested_by="a", details={})
    assert move.status == status


def test_only_the_latest_approved_move_is_undone_alone(ann, bob):
    for number in (2, 3):
        ann.set_alias("m", "live", number)
        decide(bob, "approve")
    assert ann("POST", "models/m/aliases/live/rollback").status_code == 200
    assert ann("POST", "models/m/aliases/live/rollback").status_code == 202
    assert live() == 2


def test_an_old_approval_does_not_cover_a_rollback(ann, bob):
    ann.set_alias("m", "live", 2)
    decide(bob, "approve")
    AliasMove.objects.update(decided_at=timezone.now() - timedelta(days=8))
    assert ann("POST", "models/m/aliases/live/rollback").status_code == 202


def test_a_request_ends_when_the_alias_moves_under_it(ann, bob):
    ann.set_alias("m", "live", 2)
    first = newest()
    assert "asks for that already" in ann("PUT", "models/m/aliases/live", {"version": 2}).text
    assert "awaits approval" in ann("DELETE", "models/m/versions/2").text
    ann.set_alias("m", "live", 3)
    decide(bob, "approve")
    assert "the alias changed: 1 → 3" in decide(bob, "approve", first).json()["error"]["message"]
    assert live() == 3


def test_rejected_and_withdrawn_moves_never_go_live(ann, bob, worker, cli):
    ann.set_alias("m", "live", 2)
    assert decide(bob, "withdraw").status_code == 403
    assert decide(bob, "reject", comment="no").json()["status"] == "rejected"
    ann.set_alias("m", "live", 2)
    running = approvals.approve(newest(), "bob")
    assert decide(ann, "withdraw").json()["status"] == "withdrawn"
    aliases.finish_move(running)
    moves = json.loads(cli("alias", "history", "m", "--json"))
    assert [(m["status"], m["decided_by"]) for m in moves[:2]] == [
        ("withdrawn", "bob"),
        ("rejected", "key:bob"),
    ]
    assert live() == 1


def test_the_groups_divide_the_work_in_the_admin(member, worker):
    publisher, approver, viewer = (
        member(name, name) for name in ("publisher", "approver", "viewer")
    )
    screen = f"/admin/registry/alias/{Alias.objects.get().pk}/promote/?version=2"
    fields = {"reason": "<b>better</b>", **agreement(publisher.client.get(screen))}
    assert "Ask for approval" not in viewer.client.get(screen).text
    assert [user.client.post(screen, fields).status_code for user in (viewer, approver)] == [
        403
    ] * 2
    page = publisher.client.post(screen, fields).url
    shown = approver.client.get(page).text
    assert ("&lt;b&gt;better" in shown, 'value="Approve"' in shown) == (True, True)
    for user in (viewer, publisher):
        assert user.client.post(page, {"verdict": "Approve"}).status_code == 403
        assert user.client.get("/admin/registry/apikey/add/").status_code == 403
    approver.client.post(page, {"verdict": "Approve", **agreement(approver.client.get(page))})
    worker.work()
    assert (live(), newest().decided_by) == (2, "approver")
    assert "is at version 2 already" in publisher.client.post(screen, fields).text
