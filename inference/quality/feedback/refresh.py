"""Keeps each model's stored metrics current, and deletes the labels whose items have gone."""

import hashlib
import time
import zlib
from datetime import timedelta

import msgspec
import numpy as np
import pyarrow as pa
from django.db.models import F, Max, Q, Sum
from django.utils import timezone

from batchline.core.data.tensors import Array
from inference.models import FeedbackLabel, LogFile, ModelQuality
from inference.models.feedback import in_parts
from inference.quality.feedback import report
from inference.quality.feedback.matching import Matcher
from registry.artifacts.ownership import may_delete
from registry.models import AliasMove, Evaluation, RegisteredModel

# Rows and labels expire, so metrics are computed this often even if nothing else changes.
_OLDEST = timedelta(hours=1)
# About how long an item takes to reach the log.
_LOG_DELAY = timedelta(seconds=3)
# Labels that find no item, as most do if few requests are logged, must leave room for the others.
# Beyond this many the oldest go, once they have waited this long.
MAX_UNMATCHED, _LEAST_WAIT = 1_000_000, timedelta(minutes=10)


def state_of(model: RegisteredModel) -> ModelQuality | None:
    return ModelQuality.objects.defer("matched").filter(model=model).first()


def is_outdated(state: ModelQuality) -> bool:
    """Return whether computing the metrics again could change them."""
    if not state.computed_at or state.revision != state.computed_revision:
        return True
    is_old = state.most_labels > 0 and state.computed_at < timezone.now() - _OLDEST
    return is_old or state.computed_from != _sources(state.model_id)


def may_change(state: ModelQuality) -> bool:
    """Return whether the metrics are outdated, or some labels' items may be on their way."""
    return is_outdated(state) or _seconds_to_wait(state) > 0


def bring_up_to_date(model: RegisteredModel) -> None:
    """Compute the metrics if they are outdated, and wait for the items of labels that just came.

    Call it in a process that serves no requests.
    """
    # Arrow's own allocator would hold on to hundreds of megabytes more.
    pa.set_memory_pool(pa.system_memory_pool())
    if (state := state_of(model)) and is_outdated(state):
        compute(model)
    if (state := state_of(model)) and (seconds := _seconds_to_wait(state)) > 0:
        time.sleep(min(seconds, _LOG_DELAY.seconds))
        if is_outdated(state):
            compute(model)


def compute(model: RegisteredModel) -> None:
    """Compute and store the metrics of a model that has had feedback.

    Any number of processes may do so at once. The one that began last wins.
    """
    row, began = ModelQuality.objects.filter(model=model), timezone.now()
    if not (state := row.first()):
        return
    sources = _sources(model.pk)
    matcher = Matcher(model)
    findings = report.find(model, matcher)
    deleted = _delete_orphans(model, state, matcher.keys[~matcher.found])
    findings["labels"]["total"] -= deleted
    findings["labels"]["unmatched"] -= deleted
    matched = np.diff(np.sort(matcher.keys[matcher.found]), prepend=0).astype("<i8")
    row.filter(Q(computed_at=None) | Q(computed_at__lt=began)).update(
        computed_at=began,
        computed_revision=state.revision,
        computed_from=sources,
        report_json=msgspec.json.encode(findings).decode(),
        matched=zlib.compress(matched.tobytes(), 1),
        error="",
    )
    row.filter(revision=F("computed_revision"), computed_at=began).update(
        most_labels=findings["labels"]["total"]
    )


def _seconds_to_wait(state: ModelQuality) -> float:
    if not msgspec.json.decode(state.report_json)["labels"]["unmatched"]:
        return 0
    return (state.revised_at + _LOG_DELAY - timezone.now()).total_seconds()


def _sources(model: int) -> str:
    """Return a digest that changes with all that the metrics rest on, besides the labels."""
    files = LogFile.objects.filter(version__model=model).values("version").order_by("version")
    facts = (
        [*files.annotate(Sum("rows"), Max("last_time"), Max("keep"))],
        AliasMove.objects.filter(model=model).aggregate(Max("finished_at")),
        Evaluation.objects.filter(version__model=model).aggregate(Max("ended_at")),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _delete_orphans(model: RegisteredModel, state: ModelQuality, unmatched: Array) -> int:
    """Delete the labels that had an item and have lost it, or have waited as long as a log keeps.

    `unmatched` has the oldest first. Return how many went. One sent again meanwhile stays.
    """
    if not len(unmatched):
        return 0
    keeps = [timedelta(log.keep_days) for each in model.versions.all() if (log := each.config.log)]
    keeps += LogFile.objects.filter(version__model=model).values_list("keep", flat=True).distinct()
    old = _older_than(model, max(keeps, default=timedelta()))
    if len(surplus := unmatched[:-MAX_UNMATCHED]):
        old = np.append(old, np.intersect1d(surplus, _older_than(model, _LEAST_WAIT)))
    had = np.frombuffer(zlib.decompress(state.matched) if state.matched else b"", "<i8").cumsum()
    doomed = [
        (state.computed_revision, np.intersect1d(unmatched, had)),
        (state.revision, np.intersect1d(unmatched, old)),
    ]
    # In a store that is not this installation's, every item would seem to have gone.
    if not any(len(keys) for _, keys in doomed) or not may_delete():
        return 0
    return sum(
        FeedbackLabel.objects.filter(pk__in=some, revision__lte=revision).delete()[0]
        for revision, keys in doomed
        for some in in_parts(keys.tolist())
    )


def _older_than(model: RegisteredModel, age: timedelta) -> Array:
    labels = model.labels.filter(received_at__lt=timezone.now() - age)
    return np.fromiter(labels.values_list("pk", flat=True), int)
