"""Defines teams, and the names that they keep after their models are deleted."""

from django.contrib.auth.models import Group
from django.db import models


class Team(Group):
    """A group that can own models and keys. Any other group is a role."""

    class Meta:
        default_permissions = ()
        permissions = [("reach_all_teams", "Can reach the models of all teams")]
        ordering = ["name"]


class RetiredName(models.Model):
    """The name of a team's deleted model, whose history, jobs and failures stay the team's."""

    name = models.CharField(max_length=63, primary_key=True)
    # Null once the team is deleted too. Only those who reach all teams then reach the name.
    team = models.ForeignKey(Team, models.SET_NULL, null=True, related_name="retired_names")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
