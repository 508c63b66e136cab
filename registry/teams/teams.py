"""Creates, lists, changes and deletes teams. Callers guard changes with `check_all_teams`."""

from collections.abc import Sequence
from typing import TypedDict

from django.contrib.auth.models import Group, User
from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from batchline.core.errors import BadRequest, Conflict, Forbidden, NotFound
from registry.auth.groups import ROLES
from registry.auth.sso.accounts import is_linked
from registry.models import Team
from registry.models.fields import storable
from registry.teams.reach import EVERYTHING, Reach

MAX_NAME_LENGTH = 150


class TeamData(TypedDict):
    """A team, with the user names of its members."""

    name: str
    members: list[str]


def describe_team(team: Team) -> TeamData:
    return {"name": team.name, "members": sorted(user.username for user in team.user_set.all())}


def list_teams(by: Reach = EVERYTHING) -> QuerySet[Team]:
    return by.team_rows().prefetch_related("user_set")


def check_team_name(name: str) -> str:
    """Return the name, or raise BadRequest if a team cannot have it."""
    # A name is the end of the team's route.
    plain = name.isprintable() and name == name.strip(" .") and "/" not in name
    if not (plain and 0 < len(name) <= MAX_NAME_LENGTH):
        raise BadRequest(
            f"use 1 to {MAX_NAME_LENGTH} printable characters, with no '/', and no space or '.' "
            "at either end",
            "name",
        )
    if name in ROLES:
        raise BadRequest(f"{name!r} is a role", "name")
    return name


def create_team(name: str) -> Team:
    """Create a team. If a group has the name, it becomes the team, and keeps its members."""
    check_team_name(name)
    try:
        with transaction.atomic():
            team = Team(group_ptr=Group.objects.get_or_create(name=name)[0], name=name)
            team.save(force_insert=True)
    except IntegrityError as error:
        raise Conflict(f"a team named {name!r} exists") from error
    return team


def find_team(name: str, by: Reach = EVERYTHING) -> Team:
    """Return the team of this name, or raise NotFound if there is none within reach."""
    team = by.team_rows().filter(name=storable(name)).first()
    if team is None:
        raise NotFound(f"no team named {name[:150]!r}; `batchline team list` lists the teams")
    return team


@transaction.atomic
def change_members(
    team: Team, add_members: Sequence[str] = (), remove_members: Sequence[str] = ()
) -> None:
    """Remove and then add members, by their user names. What is so already is no error."""
    for field, names, change in (
        ("remove_members", remove_members, team.user_set.remove),
        ("add_members", add_members, team.user_set.add),
    ):
        for name in set(names):
            if (user := User.objects.filter(username=storable(name)).first()) is None:
                raise BadRequest(f"no user is named {name[:150]!r}", field)
            # Their next log-in would undo it, and a removal here would leave their keys working.
            if user.is_active and is_linked(user):
                message = f"{name} uses single sign-on, so change their groups at the provider"
                raise BadRequest(message, field)
            change(user)


@transaction.atomic
def delete_team(team: Team) -> None:
    """Delete a team and its group. Raise Conflict while it has a model or a key in use."""
    list(Team.objects.select_for_update().filter(pk=team.pk))
    if owned := owned_by(team):
        raise Conflict(f"the team {team} cannot be deleted: it has {' and '.join(owned)}")
    # With no team, its revoked keys would be listed to everyone.
    team.keys.update(team=None, all_teams=True)
    team.delete()


def owned_by(team: Team) -> list[str]:
    """List, in words, the first of the models and keys that prevent a team's deletion."""
    models = [f"the model {model}" for model in team.models.all()[:5]]
    return models + [f"the key {key}" for key in team.keys.filter(revoked_at=None)[:5]]


def check_all_teams(by: Reach, action: str) -> None:
    """Raise Forbidden unless `by` reaches every model of every team."""
    if not (by.all_teams and by.everything):
        raise Forbidden(
            f"only someone who reaches all teams may {action}; on the server, "
            "`batchline key create NAME --scope manage --all-teams` makes such a key"
        )
