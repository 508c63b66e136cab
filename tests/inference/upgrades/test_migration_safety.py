"""Which migrations a process of the release before can run on."""

import pytest
from django.db import migrations, models

from inference.upgrades import tables

ADD_TABLE = migrations.CreateModel("Note", [("id", models.BigAutoField(primary_key=True))])
DROP = migrations.RemoveField("apikey", "name")
UNIQUE = models.UniqueConstraint(fields=["id"], name="one")


def migration(number, *operations, app="registry", **attributes):
    kind = type("Migration", (migrations.Migration,), {"operations": operations, **attributes})
    return kind(f"{number:04}_some", app)


def add(field, model="apikey"):
    return migrations.AddField(model, "more", field)


@pytest.mark.parametrize(
    "operations",
    [
        [add(models.IntegerField(null=True))],
        [add(models.IntegerField(db_default=0))],
        [ADD_TABLE, add(models.IntegerField(), "note"), migrations.AddConstraint("note", UNIQUE)],
        [migrations.AddIndex("apikey", models.Index(fields=["name"], name="by_name"))],
        [migrations.SeparateDatabaseAndState(state_operations=[DROP])],
    ],
)
def test_what_an_older_process_can_ignore_is_safe(operations):
    assert tables.needed([migration(30, *operations)], "registry") == 0


@pytest.mark.parametrize(
    "operation",
    [
        add(models.IntegerField(default=0)),
        DROP,
        migrations.SeparateDatabaseAndState(database_operations=[DROP]),
        migrations.RenameField("apikey", "name", "title"),
        migrations.AlterField("apikey", "name", models.IntegerField()),
        migrations.AddConstraint("apikey", UNIQUE),
        migrations.DeleteModel("apikey"),
        migrations.RunPython(print),
    ],
)
def test_anything_else_needs_the_migration_itself(operation):
    applied = [migration(30, ADD_TABLE, operation), migration(31), migration(40, DROP, app="other")]
    assert tables.needed(applied, "registry") == 30


def test_a_migration_can_name_the_first_one_that_is_safe_beside_it():
    assert tables.needed([migration(30, DROP, safe_from=28)], "registry") == 28
