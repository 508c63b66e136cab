"""Tests that no route leads round an alias's requirements, and that none holds up a rollback."""

import io
from datetime import timedelta

import pytest
from django.utils import timezone

from batchline.core.errors import Conflict
from inference.quality.evaluation import datasets
from inference.quality.requirements import enforcement
from registry.models import Alias, AliasMove, Dataset, Requirement
from registry.releases import aliases, approvals, challengers, requirements
from registry.versions import edits, publish
from registry.versions.resolve import find_model
from tests.registry.frontends import Api, Refused
from tests.support.models import config


def keep():
    sent = [("holdout.csv", io.BytesIO(b"x,y\n1,2\n"))]
    return datasets.keep_dataset(find_model("m"), sent, {"label": "y"}, "ann")


def require(alias="live"):
    return requirements.add("m", alias, "ann", dataset=keep().name, metric="mae", max=0.5)


def live():
    return Alias.objects.get(name="live").version.number


def newest():
    return AliasMove.objects.latest("pk")


def test_moves_and_canaries_wait_for_their_evaluation_and_shadows_do_not(ready, worker):
    ready(), ready()
    require(), require("staging")
    for request in (
        lambda: aliases.request_move("m", "live", 2),
        lambda: challengers.request_challenger("m", "live", "canary", "ann", version=2),
        lambda: aliases.request_move("m", "staging", 2),
    ):
        move = request()
        aliases.finish_move(move)
        assert newest().status == "evaluating"
        with pytest.raises(Conflict, match="being moved already"):
            aliases.request_move("m", move.alias, 1)
        aliases.finish_evaluation(move, "too low")
        assert (newest().status, newest().error, live()) == ("failed", "too low", 1)
    shadow = challengers.request_challenger("m", "live", "shadow", "ann", version=2)
    assert shadow.status == "pending"


def test_the_first_version_gets_live_only_by_meeting_the_requirements(ready, worker):
    publish.create_model("m")
    require()
    ready()
    assert not Alias.objects.exists()
    aliases.finish_evaluation(newest(), "too low")
    ready()
    aliases.finish_evaluation(newest())
    worker.work()
    assert live() == 2


def test_requirements_and_the_baseline_outlive_their_alias(ready):
    ready(), ready()
    require()
    aliases.remove_alias("m", "live")
    ready()
    assert not Alias.objects.exists()
    assert aliases.request_move("m", "live", 2).status == "evaluating"
    assert requirements.baseline_number(find_model("m"), "live") == 1


def test_the_baseline_is_the_alias_s_version_in_whatever_order_moves_were_approved(ready, worker):
    ready(), ready()
    approvals.protect("m", "live", "root")
    for move in reversed([aliases.request_move("m", "live", number, "ann") for number in (2, 1)]):
        aliases.wait_for_move(approvals.approve(move, "bob"))
    assert requirements.baseline_number(find_model("m"), "live") == live() == 2
    assert aliases.rollback_target(find_model("m"), "live") == 1


def test_a_rollback_overtakes_a_move_that_waits_and_is_not_evaluated(frontend, ready, worker):
    ready(), ready(), ready()
    aliases.wait_for_move(aliases.request_move("m", "live", 2))
    require()
    move = aliases.request_move("m", "live", 3)
    frontend.roll_back("m", "live")
    aliases.finish_evaluation(move)
    worker.work()
    move.refresh_from_db()
    assert (live(), move.status, move.error) == (1, "failed", "a rollback overtook it")


def test_a_protected_alias_loses_a_requirement_only_with_approval(ready, cli):
    ready(), ready()
    ann, bob = (Api(name, owner=name, may_approve=True) for name in ("ann", "bob"))
    approvals.protect("m", "live", "root")
    terms = {"alias": "live", "dataset": keep().name, "metric": "mae", "max_drop": 0}
    added = ann("POST", "models/m/requirements", terms).json()
    assert ann("POST", "models/m/requirements", terms).json() == added
    route = f"models/m/requirements/{added['id']}"
    removal = ann("DELETE", route)
    assert (removal.status_code, ann("DELETE", route).status_code) == (202, 409)
    approve = f"models/m/moves/{removal.json()['id']}/approve"
    assert ann("POST", approve).status_code == 403
    assert "mae on holdout at most 0 worse than before" in cli("alias", "requirements", "m")

    move = approvals.approve(aliases.request_move("m", "live", 2, "ann"), "bob")
    assert move.status == "evaluating"
    approvals.withdraw(move, "ann")
    assert bob("POST", approve).json()["status"] == "done"
    assert ann("GET", "models/m/requirements").json()["results"] == []
    history = cli("alias", "history", "m")
    assert "requirement added: mae on" in history
    assert "requirement removed: mae on" in history


def test_a_required_data_set_goes_only_with_its_model(ready):
    ready()
    row = require()
    with pytest.raises(Conflict, match=f"needed by requirement {row.pk} of m@live"):
        datasets.delete_dataset(row.dataset)
    edits.delete_model(row.model)
    assert not Dataset.objects.exists()


def test_a_version_that_cannot_be_evaluated_loses_its_canary_and_its_move(ready, admin):
    ready(), ready(**config("FP32", [2, 2]))
    aliases.wait_for_move(
        challengers.request_challenger("m", "live", "canary", "ann", version=2, allow_breaking=True)
    )
    approvals.protect("m", "live", "root")
    move = aliases.request_move("m", "live", 2, "ann", allow_breaking=True)
    require()
    enforcement.look_ahead()
    assert newest().kind == "canary_rollback"
    approvals.approve(move, "bob")
    refusal = "version 2 cannot be judged on holdout"
    assert refusal in admin.client.get(f"/admin/registry/aliasmove/{move.pk}/change/").text
    enforcement.judge_moves()
    with pytest.raises(Conflict, match=refusal):
        aliases.wait_for_move(move)


def test_a_move_whose_evaluation_nobody_takes_up_fails(ready):
    ready(), ready()
    require()
    aliases.request_move("m", "live", 2)
    AliasMove.objects.update(leased_until=timezone.now() - timedelta(minutes=1))
    aliases.expire_moves()
    assert newest().error.startswith("its evaluation could not go on: no worker")


def test_the_command_takes_a_kept_data_set_by_its_name_and_with_its_own_label(ready, cli):
    ready(), keep()
    command = "alias", "require", "m", "live", "--metric", "mae", "--max", 1, "--dataset"
    with pytest.raises(Refused, match="no such data set; m keeps holdout"):
        cli(*command, "holdot")
    with pytest.raises(Refused, match="was kept with 'y'"):
        cli(*command, "holdout", "--label", "x")
    number = cli(*command, "holdout", "--label", "y").strip()
    assert Requirement.objects.get(pk=number).terms.max == 1
    cli("alias", "unrequire", "m", number)
    assert not Requirement.objects.exists()


def test_the_admin_adds_and_removes_a_requirement(ready, admin):
    page = f"registeredmodel/{ready().model_id}/require"
    fields = {"alias": "live", "dataset": keep().name, "metric": "mae"}
    with pytest.raises(Refused, match="a lower mae is better"):
        admin.confirm(page, **fields, min="1")
    assert "mae on holdout at most 1.5" in admin.confirm(page, **fields, max="1.5").text
    assert (
        "requirement added"
        in admin.client.get(f"/admin/registry/aliasmove/{newest().pk}/change/").text
    )
    admin.confirm(f"requirement/{Requirement.objects.get().pk}/remove")
    assert not Requirement.objects.exists()
