"""Tells which migrations a process of an earlier release can run on.

A migration that only adds what such a process can ignore is safe. Any other breaks it, unless the
migration's class says `safe_from = N`: processes that have its app's migration N can run on it.
"""

from collections.abc import Iterable, Iterator

from django.db import migrations
from django.db.migrations.operations.base import Operation

APPS = ("registry", "inference")
_HARMLESS = (
    migrations.AddIndex,
    migrations.AlterModelManagers,
    migrations.AlterModelOptions,
    migrations.CreateModel,
    migrations.RemoveConstraint,
    migrations.RemoveIndex,
    migrations.RenameIndex,
)


def format_name(app: str) -> str:
    """Return the name under which an app's tables count as a format."""
    return f"{app} tables"


def number(migration: migrations.Migration) -> int:
    return int(migration.name.partition("_")[0])


def needed(applied: Iterable[migrations.Migration], app: str) -> int:
    """Return the app's migration that a process must have in order to run on these, or 0."""
    return max((_needed(each) for each in applied if each.app_label == app), default=0)


def _needed(migration: migrations.Migration) -> int:
    operations = list(_in_database(migration.operations))
    new = {each.name_lower for each in operations if isinstance(each, migrations.CreateModel)}
    breaks = any(_breaks(operation, new) for operation in operations)
    return getattr(migration, "safe_from", number(migration) if breaks else 0)


def _in_database(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        if isinstance(operation, migrations.SeparateDatabaseAndState):
            yield from _in_database(operation.database_operations)
        else:
            yield operation


def _breaks(operation: Operation, new_models: set[str]) -> bool:
    if getattr(operation, "model_name_lower", None) in new_models:
        return False
    if isinstance(operation, migrations.AddField):
        # Django keeps a `default` out of the database, so an insert that omits the column fails.
        field = operation.field
        return not (field.null or field.many_to_many or field.has_db_default())
    return not isinstance(operation, _HARMLESS)
