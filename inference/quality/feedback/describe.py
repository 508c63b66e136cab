"""Gives a model's stored metrics as plain data, for the API, the CLI and the admin."""

from typing import Literal, TypedDict

import msgspec

from batchline.core.errors import BatchlineError
from inference.models.feedback import QUALITY_FORMAT, ModelQuality
from inference.quality.feedback.refresh import state_of
from inference.quality.feedback.report import (
    ChallengerQuality,
    Findings,
    LabelCounts,
    VersionQuality,
)
from registry.models import RegisteredModel
from registry.queries.describe import Time, describe_time


class OddLabel(TypedDict):
    """A label that names no logged item or several, or that is `unknown` to a version."""

    problem: Literal["unmatched", "ambiguous", "unknown"]
    request_id: str | None
    id: str | None
    label: str
    received_at: Time


class QualityData(TypedDict):
    """A model's metrics on the items that have labels, as of `computed_at`."""

    model: str
    computed_at: Time | None
    # Whether labels have come or gone since.
    pending: bool
    # Why the last try to compute them failed.
    error: str | None
    labels: LabelCounts
    # Newest first.
    versions: list[VersionQuality]
    challengers: list[ChallengerQuality]
    # The latest few. Null without the right to read the log.
    odd_labels: list[OddLabel] | None


def describe_quality(model: RegisteredModel, may_read_log: bool = False) -> QualityData:
    """Return what was last computed. This reads no log, and counts no labels."""
    state = state_of(model) or ModelQuality()
    if state.format > QUALITY_FORMAT:
        raise BatchlineError(f"a later release stored the quality of {model}; upgrade this one")
    found: Findings = {
        "labels": {"total": 0, "matched": 0, "unmatched": 0, "ambiguous": 0},
        "versions": [],
        "challengers": [],
        "examples": {},
    }
    found.update(msgspec.json.decode(state.report_json))
    return {
        "model": model.name,
        "computed_at": describe_time(state.computed_at) if state.computed_at else None,
        "pending": state.revision != state.computed_revision,
        "error": state.error or None,
        "labels": found["labels"],
        "versions": found["versions"],
        "challengers": found["challengers"],
        "odd_labels": _odd_labels(model, found["examples"]) if may_read_log else None,
    }


def _odd_labels(model: RegisteredModel, examples: dict[str, list[int]]) -> list[OddLabel]:
    return [
        {
            "problem": problem,  # type: ignore[typeddict-item]
            "request_id": label.request_id or None,
            "id": label.item_id or None,
            "label": label.value,
            "received_at": describe_time(label.received_at),
        }
        for problem, keys in examples.items()
        for label in model.labels.filter(pk__in=keys).order_by("-revision", "-pk")
    ]
