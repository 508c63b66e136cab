from types import SimpleNamespace as Entity

import pytest

from batchline.client.mlflow_import import conversion
from batchline.client.mlflow_import.merging import merge
from batchline.core.metadata import plain_metadata
from batchline.core.names import check_name


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("churn_v2-", "churn_v2-"),
        ("Churn Model (EU)", "churn-model-eu"),
        ("prod.ml.Rhône", "prod-ml-rhone"),
        ("2030 sales", "model-2030-sales"),
    ],
)
def test_a_name_is_made_valid(theirs, ours):
    assert conversion.plain_name(theirs, "model") == ours


def test_names_stay_apart_where_letters_are_lost():
    names = ["模型一", "模型二", "a" * 70 + "1", "a" * 70 + "2", "!!!"]
    assert len({check_name(conversion.plain_name(n, "model"), "model") for n in names}) == 5


def test_any_tags_become_valid_ones_and_each_loss_is_noted():
    tags = {"a b": "1", "a_b": "2", "long": "x\n" * 400, "名": "3"}
    tags |= {f"z{n:02}": "" for n in range(60)}
    notes = []
    fields = conversion.model_fields(Entity(name="M", description=None, tags=tags), notes.append)
    kept = plain_metadata(**conversion.as_edit(fields))["tags"]
    assert (kept["a_b"], kept["long"], kept["mlflow.name"]) == ("1", "x " * 250, "M")
    changed = [name for name, value in tags.items() if kept.get(name) != value]
    assert [name for name in changed if repr(name) not in " ".join(notes)] == []


def test_a_stage_is_an_alias_of_its_newest_version_and_live_follows_the_champion():
    stages = "Production", "Production", "Staging", "Archived"
    versions = [Entity(version=str(n), current_stage=s) for n, s in enumerate(stages, 1)]
    staged = {"production": 2, "staging": 3}
    assert conversion.aliases(Entity(aliases={}), versions, print) == staged | {"live": 2}
    found = conversion.aliases(Entity(aliases={"Champion": "4"}), versions, print)
    assert found == staged | {"champion": 4, "live": 4}


@pytest.mark.parametrize(
    ("before", "theirs", "ours", "changes", "conflicts"),
    [
        (1, 2, 1, {"k": 2}, []),
        (1, None, 1, {"k": None}, []),
        (None, 1, None, {"k": 1}, []),
        (1, 1, 2, {}, []),
        (1, 1, None, {}, []),
        (1, 2, 2, {}, []),
        (1, 2, 3, {}, ["k"]),
        (1, None, 3, {}, ["k"]),
        (None, 2, 3, {}, ["k"]),
    ],
)
def test_only_what_mlflow_alone_changed_is_taken(before, theirs, ours, changes, conflicts):
    sides = [{} if value is None else {"k": value} for value in (before, theirs, ours)]
    merged = merge(*sides, overwrite=False)
    assert (merged.changes, merged.conflicts) == (changes, conflicts)
    # The next run finds the same conflicts, and nothing to do.
    again = merge(merged.imported, sides[1], sides[2] | changes, overwrite=False)
    assert (again.changes, again.conflicts) == ({}, conflicts)
    assert merge(*sides, overwrite=True).changes == ({} if theirs == ours else {"k": theirs})
