"""Tests that a pipeline calls another team's model only while that team shares it."""

import pytest

from batchline.core.errors import Conflict
from registry.releases import consequences
from registry.versions import edits
from registry.versions.pipelines import plan_of, why_move_breaks
from tests.registry.frontends import Refused
from tests.support.models import config


def test_a_pipeline_needs_consent_whoever_saves_it(owned, key, member, cli, manifest):
    owned("m", "theirs")
    ours = key("ours")
    for frontend in (ours, member("ours"), cli):
        with pytest.raises(Refused, match="'m' belongs to another team"):
            frontend.register("p", [manifest("m")])
    assert ours("PATCH", "models/m", {"shared_with": ["ours"]}).status_code == 403
    shared = key("theirs")("PATCH", "models/m", {"shared_with": ["ours"]})
    assert shared.json()["shared_with"] == ["ours"]
    ours.register("p", [manifest("m")])
    assert ours("GET", "models/m").status_code == 403
    # Everyone could call a pipeline that has no team.
    with pytest.raises(Refused, match="a pipeline needs a team"):
        cli.register("open", [manifest("m")])


def test_an_end_of_sharing_stops_the_pipeline_and_frees_the_model(owned, pipeline, cli):
    owned("m", "theirs")
    cli("model", "edit", "m", "--share-with", "ours")
    version = pipeline("p", "ours", "m").snapshot()
    steps = plan_of(version).steps
    with pytest.raises(Refused, match="needed by a pipeline of the team ours"):
        cli("model", "delete", "m", "--yes")
    cli("model", "edit", "m", "--unshare", "ours")
    for pinned in (None, steps):
        with pytest.raises(Conflict, match="'m' belongs to another team"):
            plan_of(version, pinned)
    cli("model", "delete", "m", "--yes")


def test_a_shared_pipeline_keeps_its_own_steps_to_itself(owned, pipeline, cli):
    owned("m", "theirs")
    edits.edit_model(pipeline("inner", "theirs", "m").model, shared_with=["ours"])
    assert plan_of(pipeline("p", "ours", "inner").snapshot()).steps["s/s"] == "m@1"


def test_a_move_stops_no_pipeline_and_ends_the_sharing(owned, pipeline, cli):
    model = owned("m", "").model
    pipeline("p", "", "m")
    with pytest.raises(Refused, match="p@1 could no longer call m"):
        cli("model", "edit", "m", "--team", "theirs")
    cli("model", "edit", "p", "--team", "ours")
    cli("model", "edit", "m", "--team", "theirs", "--share-with", "ours")
    with pytest.raises(Refused, match="p@1 could no longer call m"):
        cli("model", "edit", "p", "--team", "")
    cli("model", "edit", "m", "--team", "ours")
    assert not model.shared_with.exists()


def test_another_teams_pipeline_holds_an_alias_without_being_named(owned, pipeline):
    model = owned("m", "theirs").model
    owned("m", "theirs", **config("INT32", [2]))
    edits.edit_model(model, shared_with=["ours"])
    pipeline("hush", "ours", "m")
    assert why_move_breaks("m", "live", 2) == "that would break a pipeline of the team ours"
    assert "hush" not in " ".join(consequences.of_action(model, "live", "move", 2))
    edits.edit_model(model, shared_with=[])
    assert why_move_breaks("m", "live", 2) == ""
