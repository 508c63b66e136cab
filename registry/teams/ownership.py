"""Gives a new model its team, moves a model to another, and shares it with others' pipelines."""

from collections.abc import Sequence

from django.db import transaction

from batchline.core.errors import BadRequest, Conflict, Forbidden, NotFound
from registry.models import ApiKey, RegisteredModel, RetiredName, Team, TeamChange
from registry.teams.reach import Reach
from registry.teams.teams import check_all_teams, find_team
from registry.versions.pipelines import calls_without_consent

MAX_SHARES = 1000


def team_of_new(name: str, by: Reach, asked: str = "") -> Team | None:
    """Return the team of a model that is being created, and take its name out of retirement.

    That is the team that was `asked` for, or else that of its deleted namesake, or its creator's.
    """
    retired = RetiredName.objects.filter(name=name).first()
    if retired and not (by.all_teams or retired.team_id in by.teams):
        raise _of_another_team(name)
    team: Team | None
    if asked:
        team = _find(asked, by, "team")
    elif retired:
        team = retired.team
    elif len(own := list(Team.objects.filter(pk__in=by.teams))) > 1:
        raise BadRequest(f"a new model needs one: {' or '.join(map(str, own))}", "team")
    else:
        team = own[0] if own else None
    if retired:
        if team != retired.team:
            check_all_teams(by, f"take the name {name!r}, with its history and jobs, from its team")
        retired.delete()
    return team


def check_team(model: RegisteredModel, by: Reach, asked: str = "") -> None:
    """Raise unless a model is within reach as it is stored now, and of the team `asked` for."""
    if not by.covers(model.team_id):
        raise _of_another_team(model.name)
    if asked and model.team != _find(asked, by, "team"):
        now = f"the team {model.team}" if model.team else "no team"
        raise Conflict(f"{model} has {now}, and registering does not change that", "team")


def retire_name(model: RegisteredModel) -> None:
    """Keep the name of a model that is being deleted for its team. The caller holds its lock."""
    rows = RegisteredModel.objects.filter(pk=model.pk, team__isnull=False)
    for team_id in rows.values_list("team", flat=True):
        RetiredName.objects.update_or_create(name=model.name, defaults={"team_id": team_id})


@transaction.atomic
def change_team(
    model: RegisteredModel,
    by: Reach,
    changed_by: str,
    team: str | None = None,
    shared_with: Sequence[str] | None = None,
) -> None:
    """Set a model's team, with "" for none, and the teams that it is shared with, and record it.

    None changes nothing, except that a model which moves is no longer shared: the new team has not
    agreed. A move may not stop a pipeline. An end of sharing may, since that is what it is for.
    """
    RegisteredModel.lock(model.pk)
    model.refresh_from_db(fields=["team"])
    check_team(model, by)
    before = _teams_of(model)
    moves = team not in (None, before[0])
    refused = calls_without_consent(model.name) if moves else set()
    if moves:
        check_all_teams(by, "change a model's team")
        model.team = _find(team, by, "team") if team else None
        shared_with = shared_with or ()
    if shared_with is None:
        return
    if len(shared_with) > MAX_SHARES:
        raise BadRequest(f"expected at most {MAX_SHARES} teams", "shared_with")
    if shared_with and not model.team:
        raise BadRequest(f"{model} has no team, so any pipeline may call it", "shared_with")
    anyone = Reach(all_teams=True)
    model.shared_with.set({_find(n, anyone, "shared_with") for n in shared_with} - {model.team})
    # This announces the change of sharing too.
    model.save(update_fields=["team"])
    if moves and (stopped := calls_without_consent(model.name) - refused):
        pipeline, step = min(stopped)
        raise Conflict(
            f"the pipeline {pipeline} could no longer call {step}; move the pipeline before its "
            "steps, or share the step with the pipeline's team",
            "team",
        )
    if (now := _teams_of(model)) != before:
        TeamChange.objects.create(
            model_name=model.name,
            previous_team=before[0],
            team=now[0],
            shared_with=now[1],
            changed_by=changed_by,
        )


def keys_that_lose(model: RegisteredModel, team: str) -> list[str]:
    """Return the names of the keys that reach a model now, and would not if it had this team."""
    if not team:
        return []
    keys = ApiKey.objects.filter(revoked_at=None, all_teams=False).exclude(team__name=team)
    keys = keys.filter(team=model.team) if model.team else keys
    rows = keys.order_by("name").values_list("name", "model_names")
    return [name for name, models in rows if not models or model.name in models]


def _teams_of(model: RegisteredModel) -> tuple[str, list[str]]:
    shared_with = sorted(model.shared_with.values_list("name", flat=True))
    return model.team.name if model.team else "", shared_with


def _find(name: str, by: Reach, field: str) -> Team:
    try:
        return find_team(name, by)
    except NotFound as error:
        raise BadRequest(error.message, field) from None


def _of_another_team(name: str) -> Forbidden:
    return Forbidden(f"the model {name!r} belongs to another team")
