"""Creates, finds and deletes teams."""

from django.contrib.auth.models import Group
from django.db import IntegrityError, transaction

from batchline.core.errors import BadRequest, Conflict, Forbidden, NotFound
from registry.auth.groups import ROLES
from registry.models import Team
from registry.models.fields import storable
from registry.teams.reach import EVERYTHING, Reach

MAX_NAME_LENGTH = 150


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


def create_team(name: str, by: Reach = EVERYTHING) -> Team:
    """Create a team. If a group has the name, it becomes the team, and keeps its members."""
    check_all_teams(by, "create a team")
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
def delete_team(team: Team, by: Reach = EVERYTHING) -> None:
    """Delete a team and its group. Raise Conflict while it has a model or a key in use."""
    check_all_teams(by, "delete a team")
    list(Team.objects.select_for_update().filter(pk=team.pk))
    owned = [f"the model {model}" for model in team.models.all()[:5]]
    owned += [f"the key {key}" for key in team.keys.filter(revoked_at=None)[:5]]
    if owned:
        raise Conflict(f"the team {team} cannot be deleted: it has {' and '.join(owned)}")
    # With no team, its revoked keys would be listed to everyone.
    team.keys.update(team=None, all_teams=True)
    team.delete()


def check_all_teams(by: Reach, action: str) -> None:
    """Raise Forbidden unless `by` reaches every model of every team."""
    if not (by.all_teams and by.everything):
        raise Forbidden(
            f"only someone who reaches all teams may {action}; on the server, "
            "`batchline key create NAME --scope manage --all-teams` makes such a key"
        )
