"""Lists registry rows for the management API and the CLI.

The number of queries that a list takes does not grow with its length.
"""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import Prefetch, QuerySet

from batchline.core.errors import BadRequest
from batchline.core.names import check_name
from registry.models import (
    Alias,
    AliasMove,
    ApiKey,
    ArchivedMove,
    ModelVersion,
    NameChange,
    RegisteredModel,
    TeamChange,
)
from registry.releases import history
from registry.releases.aliases import expire_moves
from registry.versions.resolve import find_model
from registry.versions.tags import with_tags


def models(tags: Sequence[str] = ()) -> QuerySet[RegisteredModel]:
    rows = with_tags(RegisteredModel.objects.select_related("team"), tags)
    return rows.prefetch_related(Prefetch("aliases", Alias.brief()), "other_names", "shared_with")


def name_changes(model: str) -> QuerySet[NameChange]:
    """Return the history of a model's other names, newest first. It outlives the model."""
    return NameChange.objects.filter(model_name=check_name(model, "model"))


def team_changes(model: str) -> QuerySet[TeamChange]:
    """Return the history of a model's team and sharing, newest first. It outlives the model."""
    return TeamChange.objects.filter(model_name=check_name(model, "model"))


def versions(model: str, tags: Sequence[str] = ()) -> QuerySet[ModelVersion]:
    return with_tags(ModelVersion.brief().filter(model=find_model(model)).order_by("-number"), tags)


def aliases(model: str, at: datetime | None = None) -> list[Alias]:
    """Return a model's aliases, as they are now or as they were at the time `at`."""
    row = find_model(model)
    return history.aliases_at(row, at) if at else list(Alias.brief().filter(model=row))


def moves(model: str, alias: str = "", status: str = "") -> QuerySet[AliasMove]:
    """Return a model's alias history, newest first, after failing any overdue moves."""
    expire_moves()
    return find_model(model).moves.order_by("-pk").filter(**_move_filters(alias, status))


def archived_moves(model: str, alias: str = "", status: str = "") -> QuerySet[ArchivedMove]:
    """Return the alias history of every deleted model that had this name."""
    name = check_name(model, "model")
    return ArchivedMove.objects.filter(model_name=name, **_move_filters(alias, status))


def keys(revoked: bool = False) -> QuerySet[ApiKey]:
    """Return the keys that are not revoked or, with `revoked`, only those that are."""
    rows = ApiKey.objects.select_related("team").filter(revoked_at__isnull=not revoked)
    return rows.prefetch_related("old_secrets").order_by("name", "pk")


def _move_filters(alias: str, status: str) -> dict[str, str]:
    if status and status not in AliasMove.Status.values:
        raise BadRequest(f"expected one of {', '.join(AliasMove.Status.values)}", "status")
    wanted = {"alias": alias and check_name(alias, "alias"), "status": status}
    return {field: value for field, value in wanted.items() if value}
