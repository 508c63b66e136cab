"""Defines teams, the history of who had a model, and the names of their deleted models."""

from django.contrib.auth.models import Group
from django.db import models


class Team(Group):
    """A group that can own models and keys. Any other group is a role."""

    class Meta:
        default_permissions = ()
        permissions = [("reach_all_teams", "Can reach the models of all teams")]
        ordering = ["name"]


class TeamChange(models.Model):
    """A record that a model moved, or was shared or unshared. It outlives the model and teams."""

    announces_changes = False

    model_name = models.CharField(max_length=63, db_index=True)
    # The names that the teams had then. Empty for no team.
    previous_team = models.CharField(max_length=150, blank=True)
    team = models.CharField(max_length=150, blank=True)
    shared_with = models.JSONField(default=list)
    changed_by = models.CharField(max_length=200, blank=True)
    changed_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ()
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"a change of the teams of {self.model_name}"


class RetiredName(models.Model):
    """The name of a team's deleted model, whose history, jobs and failures stay the team's."""

    name = models.CharField(max_length=63, primary_key=True)
    # Null once the team is deleted too. Only those who reach all teams then reach the name.
    team = models.ForeignKey(Team, models.SET_NULL, null=True, related_name="retired_names")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
