"""Says which models a user or a key reaches. Every page, route and list asks here.

Everyone reaches the models that have no team, and those of their own teams. What they may do with
them is a matter of their roles, or of their key's scope.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from django.db.models import QuerySet

from batchline.core.errors import Forbidden
from registry.models import ApiKey, RegisteredModel, RetiredName, Team

Rows = TypeVar("Rows", bound=QuerySet[Any, Any])

REACH_ALL_TEAMS = "registry.reach_all_teams"


@dataclass(frozen=True, slots=True)
class Reach:
    """The models that someone reaches, as of when it was read. Its checks make no query."""

    all_teams: bool = False
    # The ids of their own teams.
    teams: frozenset[int] = frozenset()
    # The names that a key is limited to. Empty for no such limit.
    models: frozenset[str] = frozenset()
    # The names that belong to other teams.
    barred: frozenset[str] = frozenset()
    # Whether no model is out of reach, which is what the installation's own affairs need.
    everything: bool = False

    def may_use(self, model: str) -> bool:
        """Return whether a name is within reach. It need not be that of a model."""
        return model not in self.barred and (not self.models or model in self.models)

    def check_model(self, model: str) -> None:
        """Raise Forbidden unless the name is within reach."""
        if self.models and model not in self.models:
            raise Forbidden(f"this key may not use the model {model[:80]!r}")
        if model in self.barred:
            raise Forbidden(f"the model {model!r} belongs to another team")

    def covers(self, team_id: int | None) -> bool:
        """Return whether the things of this team, or with None of no team, are within reach."""
        return self.all_teams or team_id is None or team_id in self.teams

    def covers_key(self, key: ApiKey) -> bool:
        """Return whether a key is of one of these teams. Keys of no team are for those of none."""
        if self.all_teams or key.all_teams:
            return self.all_teams
        return key.team_id in self.teams if key.team_id else not self.teams

    def filter_keys(self, keys: QuerySet[ApiKey]) -> QuerySet[ApiKey]:
        """Return the keys that `covers_key` allows."""
        if self.all_teams:
            return keys
        own = keys.filter(team__in=self.teams) if self.teams else keys.filter(team=None)
        return own.filter(all_teams=False)

    def filter(self, rows: Rows, field: str = "model__name") -> Rows:
        """Return the rows within reach. `field` is the path to the name of a row's model."""
        if self.models:
            rows = rows.filter(**{f"{field}__in": self.models})
        if not (self.all_teams or self.everything):
            for names in _of_other_teams(self.teams):
                rows = rows.exclude(**{f"{field}__in": names})
        return rows

    def team_rows(self) -> QuerySet[Team]:
        """Return the teams within reach, by name."""
        return Team.objects.all() if self.all_teams else Team.objects.filter(pk__in=self.teams)


# What a command on the server itself reaches.
EVERYTHING = Reach(all_teams=True, everything=True)


def reach_of(who: Any) -> Reach:
    """Return what an `ApiKey` or an admin user reaches. A user's is read once for each request."""
    if isinstance(who, ApiKey):
        teams = frozenset([who.team_id] if who.team_id else [])
        return _read(who.all_teams, teams, frozenset(who.model_names))
    if not hasattr(who, "_reach"):
        if who.has_perm(REACH_ALL_TEAMS):
            who._reach = EVERYTHING
        else:
            own = Team.objects.filter(user=who.pk) if who.pk else Team.objects.none()
            who._reach = _read(False, frozenset(own.values_list("pk", flat=True)), frozenset())
    reach: Reach = who._reach
    return reach


def _read(all_teams: bool, teams: frozenset[int], models: frozenset[str]) -> Reach:
    if all_teams:
        return Reach(True, teams, models, everything=not models)
    owned, retired = _of_other_teams(teams)
    if models:
        owned, retired = owned.filter(name__in=models), retired.filter(name__in=models)
    barred = _shared(frozenset(owned.union(retired, all=True)))
    everything = not (models or barred or Team.objects.exists())
    return Reach(False, teams, models, barred, everything)


def _of_other_teams(teams: frozenset[int]) -> tuple[QuerySet[Any, str], QuerySet[Any, str]]:
    """Return the names of the other teams' models, and those of their deleted ones."""
    owned = RegisteredModel.objects.filter(team__isnull=False).exclude(team__in=teams).order_by()
    retired = RetiredName.objects.exclude(team__in=teams)
    return owned.values_list("name", flat=True), retired.values_list("name", flat=True)


@lru_cache(maxsize=64)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """Return an equal set that is already in memory, so that a team's cached keys share one."""
    return names
