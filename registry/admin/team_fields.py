"""Adds the choice of a team to the admin's forms, for users who have such a choice."""

from typing import Any

from django import forms

from registry.models import ApiKey
from registry.teams.reach import Reach

# No team's name has a slash.
_ALL = "/all"


def add_team_field(form: forms.BaseForm, reach: Reach, empty: str, help_text: str) -> None:
    """Add the field `team` if the user reaches several teams, or all of them."""
    names = [(team.name, team.name) for team in reach.team_rows()]
    if len(names) > (not reach.all_teams):
        choices = [("", empty), *names]
        form.fields["team"] = forms.ChoiceField(
            choices=choices, required=False, help_text=help_text
        )


def add_key_team_field(form: forms.BaseForm, reach: Reach, key: ApiKey | None = None) -> None:
    """Add the field `team` to a key's form. The members of teams must choose one of those."""
    choices = [(team.name, team.name) for team in reach.team_rows()]
    if not choices:
        return
    if reach.all_teams:
        choices = [("", "No team"), *choices, (_ALL, "All teams")]
    elif len(choices) > 1 and not key:
        choices = [("", "Choose one"), *choices]
    form.fields["team"] = forms.ChoiceField(
        choices=choices,
        required=not reach.all_teams,
        initial=key and (key.team.name if key.team else _ALL * key.all_teams),
        help_text="It reaches this team's models, and those that have no team.",
    )


def with_key_team(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a key form's fields, with `team` in the form that `create_key` and `edit_key` take."""
    if "team" not in fields:
        return fields
    is_all = fields["team"] == _ALL
    return fields | {"team": "" if is_all else fields["team"], "all_teams": is_all}
