"""Gives models other names, such as `org/repo`, by which the language routes also find them.

A name belongs to one model only, whether as its own or as an other name.
"""

import re
from collections.abc import Sequence

from django.db import transaction

from batchline.core.errors import BadRequest, Conflict
from batchline.core.names import NAME_PATTERN, check_other_name
from registry.models import NameChange, OtherName, RegisteredModel, VersionCounter
from registry.teams.ownership import check_team, team_of_new
from registry.teams.reach import EVERYTHING, Reach

MAX_OTHER_NAMES = 32


def all_other_names() -> dict[str, str]:
    """Return the own name of the model that each other name stands for."""
    return dict(OtherName.objects.values_list("name", "model__name"))


@transaction.atomic
def change_other_names(
    model: RegisteredModel,
    by: str,
    add: Sequence[str] = (),
    remove: Sequence[str] = (),
    reach: Reach = EVERYTHING,
) -> None:
    """Remove and then add other names, and record each change. What is so already is no error."""
    if len(add) > MAX_OTHER_NAMES:
        raise _too_many()
    # Names are locked before their model, as when a model is created.
    for name in sorted(add):
        _lock(check_other_name(name))
    RegisteredModel.lock(model.pk)
    for row in model.other_names.all():
        if row.name in remove:
            _check_unprotected(model, row.name)
            row.delete()
            _record(model, row.name, by, is_removal=True)
    for name in add:
        # The name of another team's deleted model may still have callers.
        if name in reach.barred or RegisteredModel.objects.filter(name=name).exists():
            raise Conflict(f"{name!r} is a model's own name", "other_names")
        row, created = OtherName.objects.get_or_create(name=name, defaults={"model": model})
        if row.model_id != model.pk:
            other = row.model if reach.may_use(row.model.name) else "another team's model"
            raise Conflict(f"{name!r} stands for {other}; remove it there first", "other_names")
        if created:
            _record(model, name, by)
    if model.other_names.count() > MAX_OTHER_NAMES:
        raise _too_many()


def get_or_create_model(
    name: str, reach: Reach = EVERYTHING, team: str = ""
) -> tuple[RegisteredModel, bool]:
    """Return the model of this name, and whether it is new. Call it inside a transaction.

    Raise Conflict if the name is an other name, whose callers a new model would take over. Raise
    Forbidden if it is another team's, as it may have become during an upload. The model is locked.
    """
    locked = RegisteredModel.objects.select_for_update().filter(name=name)
    if (model := locked.first()) is None:
        _lock(name)
        model = locked.first()
    if model:
        check_team(model, reach, team)
        return model, False
    if OtherName.objects.filter(name=name).exists():
        raise Conflict(f"{name!r} is taken, as an other name of a model")
    return RegisteredModel.objects.create(name=name, team=team_of_new(name, reach, team)), True


def record_deletion(model: RegisteredModel, by: str) -> None:
    """Record that a model which is being deleted loses its other names."""
    for row in model.other_names.all():
        _record(model, row.name, by, is_removal=True)


def _check_unprotected(model: RegisteredModel, name: str) -> None:
    # One person alone could otherwise send the name's callers to another model.
    if alias := model.aliases.filter(protected=True).first():
        raise Conflict(f"{name!r} cannot be removed while {alias} is protected", "other_names")


def _lock(name: str) -> None:
    """Keep others from taking a name that could be a model's own, until the transaction ends."""
    if re.fullmatch(NAME_PATTERN, name):
        VersionCounter.objects.select_for_update().get_or_create(name=name)


def _record(model: RegisteredModel, name: str, by: str, is_removal: bool = False) -> None:
    NameChange.objects.create(
        model_name=model.name, name=name, is_removal=is_removal, changed_by=by
    )


def _too_many() -> BadRequest:
    return BadRequest(f"a model can have at most {MAX_OTHER_NAMES}", "other_names")
