"""Tests that a change of classes, columns or accepted cells counts as a breaking change."""

import pytest

from batchline.core.config.version_config import parse_config
from batchline.core.versions import InspectionResult, Version
from registry.releases.compatibility import breaking_changes
from tests.registry.frontends import Refused
from tests.support.models import tensor


def signature(classes=(), output="probabilities", **row):
    outputs = [tensor(output, shape=[2], classes=classes)]
    return {"inputs": [tensor("x", shape=[2]) | row], "outputs": outputs}


def version(*notes, config=None, **parts):
    parsed = parse_config({"signature": signature(**parts)}).signature
    return Version("", "m", 1, parse_config(config), InspectionResult(parsed, notes=notes))


def test_alias_does_not_move_to_a_version_with_other_classes(cli, ready):
    ready(signature=signature(["fraud", "ok"]))
    ready(signature=signature(["clean", "fraud"]))
    with pytest.raises(Refused, match="had the classes fraud, ok, and now has clean, fraud"):
        cli("alias", "set", "m", "live", 2)


@pytest.mark.parametrize("output", ["probabilities", "output_probability"])
def test_classes_that_a_stored_version_has_only_in_its_note_count(output):
    stored = version(f"The columns of {output} are the classes fraud, ok.", output=output)
    assert breaking_changes(stored, version(classes=["fraud", "ok"], output=output)) == []
    (change,) = breaking_changes(stored, version(classes=["clean", "fraud"], output=output))
    assert "had the classes fraud, ok" in change


def test_labels_of_a_stored_versions_translator_are_its_classes():
    config = {"translator": {"name": "table", "options": {"labels": ["fraud", "ok"]}}}
    stored = version("The columns of probabilities are the classes 0, 1.", config=config)
    assert breaking_changes(stored, version(classes=["fraud", "ok"])) == []
    (change,) = breaking_changes(stored, version(classes=["clean", "fraud"]))
    assert "had the classes fraud, ok" in change


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({"columns": ["a", "b"]}, {"columns": ["b", "a"]}, "had the columns a, b, and now has b"),
        ({"nullable": True}, {}, "may no longer be null"),
        ({"booleans": True}, {}, "no longer takes true and false"),
    ],
)
def test_other_columns_and_stricter_cells_break_callers(old, new, said):
    (change,) = breaking_changes(version(**old), version(**new))
    assert said in change
    assert breaking_changes(version(), version(**old)) == []


def test_datetime_that_loses_or_changes_its_zone_breaks_callers():
    def timed(**fields):
        return version(datatype="DATETIME", dtype="datetime64[ns]", **fields)

    zurich = timed(zone="Europe/Zurich")
    assert "no longer takes times with an offset" in breaking_changes(zurich, timed())[0]
    assert "in UTC, not Europe/Zurich" in breaking_changes(zurich, timed(zone="UTC"))[0]
    assert breaking_changes(timed(), zurich) == breaking_changes(zurich, zurich) == []


def test_input_that_is_no_longer_used_breaks_nobody():
    unused = version(datatype="STRING", shape=[], optional=True, ignored=True)
    assert breaking_changes(version(), unused) == []
