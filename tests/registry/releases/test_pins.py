"""Tests that a protected alias which pins its steps leaves no way round approval."""

import pytest

from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import Conflict
from batchline.core.names import parse_ref
from registry.models import Alias, AliasMove
from registry.releases import aliases, approvals, consequences
from registry.versions import edits, publish
from registry.versions.pipelines import plan_of
from registry.versions.resolve import find_version, resolve
from tests.registry.frontends import agreement


def steps(ref):
    return plan_of(resolve(parse_ref(ref))).steps


@pytest.fixture
def pipeline(tmp_path, worker):
    """`pipeline(name, step)` makes the next version of a pipeline of one step, named `s`."""

    def make(name="p", step="m"):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "pipeline.yaml").write_text(
            f"kind: Pipeline\nspec: {{steps: [{{name: s, model: {step}}}], output: {{steps: [s]}}}}"
        )
        version = publish.create_version(name, folder, VersionConfig())
        publish.mark_ready(version, version.config, version.inspection)

    return make


@pytest.fixture
def move(worker):
    def make(model, number, approved=False):
        asked = aliases.request_move(model, "live", number, "ann")
        if approved:
            approvals.approve(asked, "bob")
        worker.work()
        return asked

    return make


@pytest.fixture(autouse=True)
def protected(ready, pipeline):
    ready(), ready(), pipeline()
    approvals.protect("p", "live", "ann")


def pin():
    approvals.pin_steps("p", "live", "ann")


def test_without_pins_a_step_follows_its_alias_and_protecting_says_so(move):
    move("m", 2)
    assert steps("p") == {"s": "m@2"}
    said = consequences.of_action(find_version(parse_ref("p")).model, "live", "protect")
    assert "unless you also pin the steps" in said[-1]


@pytest.mark.parametrize("way", ["cli", "api", "admin"])
def test_a_pinned_step_stays_when_its_alias_moves(way, api, cli, admin, move):
    if way == "cli":
        assert "s to m@1" in cli("alias", "pin", "p", "live", "--dry-run")
        cli("alias", "pin", "p", "live")
    elif way == "api":
        assert api("POST", "models/p/aliases/live/pin").json()["summary"] == "steps pinned"
    else:
        alias = Alias.objects.get(model__name="p")
        path = f"/admin/registry/alias/{alias.pk}/pin/"
        page = f"/admin/registry/registeredmodel/{alias.model_id}/change/"
        assert path in admin.client.get(page).text
        admin.client.post(path, agreement(admin.client.get(path)))
    move("m", 2)
    assert (resolve(parse_ref("m")).number, steps("p")) == (2, {"s": "m@1"})
    assert api("GET", "models/p/aliases/live").json()["pins_steps"]
    assert api("POST", "models/p/aliases/live/pin").status_code == 409
    with pytest.raises(Conflict, match="needed by the pipeline p@1"):
        edits.delete_version(find_version(parse_ref("m@1")))


def test_what_is_approved_is_what_was_proposed_and_a_rollback_restores_its_steps(
    pipeline, move, worker
):
    pin()
    move("m", 2)
    pipeline()
    asked = move("p", 2)
    move("m", 1)
    assert any("s to m@2" in line for line in consequences.of_approval(asked))
    approvals.approve(asked, "bob")
    worker.work()
    assert steps("p") == {"s": "m@2"}
    move("m", 2)
    aliases.request_rollback("p", "live", "ann")
    worker.work()
    assert steps("p") == {"s": "m@1"}


def test_pinning_covers_open_requests_and_the_rollback_that_needs_no_approval(pipeline, move):
    pipeline(), pipeline(), pipeline()
    move("p", 2, approved=True)
    move("p", 3)
    pin()
    move("m", 2)
    assert [steps(f"p@{number}")["s"] for number in (1, 2, 3, 4)] == ["m@1", "m@1", "m@1", "m@2"]


def test_pins_reach_into_inner_pipelines_and_hold_inside_outer_ones(pipeline, move):
    pipeline("inner"), pipeline("p", "inner"), pipeline("outer", "p@2")
    pin()
    move("p", 2, approved=True)
    move("m", 2)
    assert steps("inner") == {"s": "m@2"}
    assert steps("p") == {"s": "inner@1", "s/s": "m@1"}
    assert steps("outer") == {"s": "p@2", "s/s": "inner@1", "s/s/s": "m@1"}


def test_what_was_fixed_to_other_steps_before_the_pinning_still_runs(pipeline, move):
    pipeline("m", "m@1"), pipeline("outer", "p")
    move("m", 3)
    of_a_job = steps("p")
    approvals.protect("outer", "live", "ann")
    approvals.pin_steps("outer", "live", "ann")
    move("m", 2)
    pin()
    assert steps("p") == {"s": "m@2"}
    assert plan_of(resolve(parse_ref("p")), of_a_job).steps == {"s": "m@3", "s/s": "m@1"}
    assert steps("outer") == {"s": "p@1", "s/s": "m@3", "s/s/s": "m@1"}


def test_only_a_second_person_ends_the_pinning(api):
    assert "protect it first" in api("POST", "models/m/aliases/live/pin").text
    pin()
    asked = approvals.request_unprotect("p", "live", "ann")
    assert Alias.objects.get(model__name="p").pins_steps
    assert approvals.approve(asked, "bob").status == AliasMove.Status.DONE
    assert not Alias.objects.get(model__name="p").pins_steps
