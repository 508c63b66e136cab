"""Tests who gets a new model, who may move one, and which keys a team can make."""

import pytest
from django.contrib.auth.models import Group, Permission, User

from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import Forbidden
from registry.auth.keys import create_key, find_caller
from registry.models import ApiKey, RegisteredModel, Team
from registry.teams.reach import reach_of
from registry.versions import edits, publish
from tests.registry.frontends import Admin, Api, Refused, uploaded


def team_of(name):
    return RegisteredModel.objects.values_list("team__name", flat=True).get(name=name)


def names(api, route="models"):
    return [row["name"] for row in api("GET", route).json()["results"]]


def test_a_key_reaches_its_teams_models_and_those_of_none(owned, key):
    for name, team in {"a": "ours", "b": "theirs", "c": ""}.items():
        owned(name, team)
    assert names(key("ours")) == ["a", "c"]
    assert names(key()) == ["c"]
    assert names(key(all_teams=True)) == ["a", "b", "c"]
    # Naming a model only narrows a key.
    assert names(key(models=["b", "c"])) == ["c"]


def test_a_new_model_gets_its_creators_team(key, member, cli, onnx_file):
    key("ours").register("by-key", [onnx_file])
    member("theirs").register("by-user", [onnx_file])
    key().register("by-none", [onnx_file])
    cli("register", "by-cli", onnx_file, "--team", "ours")
    both = member("ours", "theirs")
    with pytest.raises(Refused, match="a new model needs one: ours or theirs"):
        both.register("chosen", [onnx_file])
    both.post("modelversion/add", name="chosen", team="theirs", file=[uploaded(onnx_file)])
    both.register("by-none", [onnx_file])
    found = [team_of(name) for name in ("by-key", "by-user", "by-none", "by-cli", "chosen")]
    assert found == ["ours", "theirs", None, "ours", "theirs"]


def test_registering_takes_no_model_and_gives_none_away(owned, key, member, onnx_file):
    owned("a", "theirs"), owned("c", "")
    api = key("ours")
    for frontend in (api, member("ours")):
        with pytest.raises(Refused, match="belongs to another team"):
            frontend.register("a", [onnx_file])
    assert api.upload("c", file=uploaded(onnx_file), team="ours").status_code == 409
    assert api.upload("new", file=uploaded(onnx_file), team="theirs").status_code == 400
    assert api("POST", "models", {"name": "new", "team": "theirs"}).status_code == 400
    assert api("PATCH", "models/c/versions/1", {"parent": "a@1"}).status_code == 403
    assert names(key(all_teams=True)) == ["a", "c"]


def test_a_name_that_another_team_takes_during_an_upload_is_refused(owned, onnx_file):
    reach = reach_of(create_key("k", team="ours")[0])
    owned("a", "theirs")
    with pytest.raises(Forbidden, match="belongs to another team"):
        publish.create_version("a", onnx_file.parent, VersionConfig(), reach=reach)


def test_only_who_reaches_all_teams_moves_a_model(owned, key, member):
    ours, free = owned("a", "ours").model, owned("c", "").model
    api, user, root = key("ours"), member("ours"), key(all_teams=True)
    for model, team in ((ours, "theirs"), (ours, ""), (free, "ours")):
        assert api("PATCH", f"models/{model}", {"team": team}).status_code == 403
        user.post(f"registeredmodel/{model.pk}/change", team=team, description="x")
    assert (team_of("a"), team_of("c")) == ("ours", None)
    assert api("PATCH", "models/a", {"team": "ours"}).status_code == 200
    assert root("PATCH", "models/a", {"team": "theirs"}).json()["team"] == "theirs"
    assert api("GET", "models/a").status_code == 403


def test_the_admin_names_the_keys_that_a_move_cuts_off(owned, admin):
    model = owned("a", "").model
    create_key("shop", models=["a"]), create_key("other", models=["b"])
    create_key("kept", team="ours"), create_key("root", all_teams=True)
    page = admin.client.post(
        f"/admin/registry/registeredmodel/{model.pk}/change/", {"team": "ours"}
    )
    assert "These keys then get 403 for it: shop." in page.text
    assert team_of("a") is None
    page = admin.post(f"registeredmodel/{model.pk}/change", team="ours", shared_with="theirs")
    assert "the team ours, and is shared with the pipelines of theirs" in page.text


def test_a_deleted_models_name_and_history_stay_with_its_team(owned, key, cli, onnx_file):
    edits.delete_model(owned("a", "theirs").model)
    owned("c", "")
    ours, theirs = key("ours"), key("theirs")
    assert ours("GET", "models/a/moves?deleted=1").status_code == 403
    assert theirs("GET", "models/a/moves?deleted=1").json()["count"] > 0
    assert ours("POST", "models", {"name": "a"}).status_code == 403
    assert ours("PATCH", "models/c", {"add_other_names": ["a"]}).status_code == 409
    cli.register("a", [onnx_file])
    assert team_of("a") == "theirs"

    cli("model", "delete", "a", "--yes"), cli("key", "revoke", "of-theirs")
    cli("team", "delete", "theirs")
    assert ours("GET", "models/a/moves?deleted=1").status_code == 403
    assert names(key(), "keys?revoked=1") == []


def test_a_deleted_models_history_changes_teams_only_as_a_model_would(
    owned, member, key, onnx_file
):
    edits.delete_model(owned("a", "theirs").model)
    with pytest.raises(Refused, match="only someone who reaches all teams may take the name"):
        member("ours", "theirs").post(
            "modelversion/add", name="a", team="ours", file=[uploaded(onnx_file)]
        )
    assert key(all_teams=True)("POST", "models", {"name": "a", "team": "ours"}).status_code == 201


def test_each_move_and_change_of_sharing_is_recorded(ready, key, member, cli):
    model, theirs, user = ready("a").model, key("theirs"), member("theirs")
    key(all_teams=True)("PATCH", "models/a", {"team": "theirs"})
    for _ in range(2):
        theirs("PATCH", "models/a", {"team": "theirs", "shared_with": ["ours"]})
    page = user.post(f"registeredmodel/{model.pk}/change", shared_with="")
    assert "none → theirs" in page.text
    cli("model", "delete", "a", "--yes")
    rows = theirs("GET", "models/a/team-changes").json()["results"]
    assert [[*row.values()][:4] for row in rows] == [
        ["theirs", "theirs", [], "in-theirs"],
        ["theirs", "theirs", ["ours"], "key:of-theirs"],
        [None, "theirs", [], "key:of-all_teams"],
    ]
    assert "key:of-all_teams" in cli("model", "teams", "a")


def test_an_other_name_does_not_tell_whose_it_is(owned, key):
    edits.edit_model(owned("a", "theirs").model, add_other_names=["org/repo"])
    owned("b", "ours")
    reply = key("ours")("PATCH", "models/b", {"add_other_names": ["org/repo"]})
    assert "stands for another team's model" in reply.json()["error"]["message"]


def test_a_key_makes_and_edits_keys_only_within_its_team(key):
    ours, none = key("ours"), key()
    assert ours("POST", "keys", {"name": "k"}).json()["team"] == "ours"
    assert none("POST", "keys", {"name": "n"}).json()["team"] is None
    for api, own in ((ours, "k"), (none, "n")):
        for wider, status in (({"team": "theirs"}, 404), ({"all_teams": True}, 403)):
            assert api("POST", "keys", {"name": "x", **wider}).status_code == status
            assert api("PATCH", f"keys/{own}", wider).status_code == status
    assert ours("PATCH", "keys/k", {"team": None}).status_code == 403
    key(all_teams=True)
    assert (names(ours, "keys"), names(none, "keys")) == (["k", "of-ours"], ["n", "of-none"])


def test_a_member_makes_keys_only_for_their_team(member, admin):
    user = member("ours")
    for team in ("", "theirs", "/all"):
        with pytest.raises(Refused):
            user.create_key("k", team=team)
    assert find_caller(user.create_key("k", team="ours")).team == "ours"
    page = f"apikey/{ApiKey.objects.get().pk}/change"
    with pytest.raises(Refused):
        user.post(page, team="/all")
    admin.post(page, team="/all")
    assert ApiKey.objects.values_list("team", "all_teams").get() == (None, True)
    assert not find_caller(member().create_key("n", team="/all")).reach.all_teams


def test_commands_change_a_keys_team(cli):
    token = cli.create_key("k", team="ours")
    for options, expected in (
        (["--all-teams"], ("", True)),
        (["--team", "theirs"], ("theirs", False)),
        (["--rate", "5"], ("theirs", False)),
        (["--no-team"], ("", False)),
    ):
        cli("key", "edit", "k", *options)
        assert ((caller := find_caller(token)).team, caller.reach.all_teams) == expected


def test_nobody_joins_a_team_without_reaching_all(key, member, teams):
    client, user = member("ours").client, User.objects.get()
    fields = {"username": user.username, "groups": [team.pk for team in teams], "is_staff": "on"}
    assert client.post(f"/admin/auth/user/{user.pk}/change/", fields).status_code in (302, 403)
    change = {"add_members": [user.username]}
    assert key("ours")("PATCH", "teams/ours", change).status_code == 403
    assert [group.name for group in user.groups.all()] == ["ours"]
    assert key(all_teams=True)("PATCH", "teams/theirs", change).json()["members"] == ["in-ours"]
    assert not Permission.objects.filter(codename="reach_all_teams", group__isnull=False)


@pytest.mark.parametrize(
    ("codename", "status"), [("trust_code", 403), ("change_user", 403), ("add_apikey", 200)]
)
def test_a_key_gives_no_member_a_right_that_it_lacks(teams, codename, status):
    ann, root = User.objects.create_user("ann"), Api(all_teams=True)
    for group in (teams[0], Group.objects.create(name="admins")):
        group.permissions.add(Permission.objects.get(codename=codename))
    assert root("PATCH", "teams/ours", {"add_members": ["ann"]}).status_code == status
    root("POST", "teams", {"name": "admins"})
    assert ann.groups.exists() == Team.objects.filter(name="admins").exists() == (status == 200)


def test_a_stored_key_is_told_how_to_get_its_webhooks_back(key, cli):
    api = key()
    assert "key edit NAME --all-teams" in api("GET", "webhooks").json()["error"]["message"]
    cli("key", "edit", "of-none", "--all-teams")
    assert api("GET", "webhooks").status_code == 200


def test_a_group_becomes_a_team_with_its_members(cli, admin, owned):
    User.objects.create_user("ann").groups.add(Group.objects.create(name="Data Science"))
    cli("team", "create", "Data Science")
    assert "ann" in cli("team", "list")
    for name, message in (("ours", "exists"), ("viewer", "is a role"), ("a/b", "printable")):
        with pytest.raises(Refused, match=message):
            cli("team", "create", name)
    admin.client.post("/admin/auth/group/add/", {"name": "new", "is_team": "on"})
    page = f"/admin/auth/group/{Team.objects.get(name='new').pk}"
    assert admin.client.post(f"{page}/change/", {"name": "renamed"}).status_code == 302
    model = owned("a", "renamed").model
    assert "the model a" in admin.client.post(f"{page}/delete/", {"post": "yes"}).text
    with pytest.raises(Refused, match="it has the model a"):
        cli("team", "delete", "renamed")
    edits.delete_model(model)
    admin.client.post(f"{page}/delete/", {"post": "yes"})
    assert not Group.objects.filter(name="renamed")


def test_with_no_team_nothing_speaks_of_one(ready, admin_client, cli, worker, key):
    Team.objects.all().delete()
    model = ready("a").model
    for page in (
        "registeredmodel",
        "registeredmodel/0/change",
        "apikey/add",
        "modelversion/add",
        f"registeredmodel/{model.pk}/change",
    ):
        shown = Admin(admin_client, worker).client.get(f"/admin/registry/{page}/").text
        assert "team" not in shown.lower()
    assert key()("GET", "webhooks").status_code == 200
    assert "TEAM" not in cli("model", "list") + cli("key", "list")
