"""Computes each version's metrics, in all and over time, and those of canaries and shadows."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal, TypedDict

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest
from inference.quality.evaluation.report import MetricValues
from inference.quality.feedback.judging import Judging, judging_of
from inference.quality.feedback.matching import Matcher, Matches, hours_of
from inference.quality.log.reader import logged_versions
from inference.quality.log.schema import OUTPUT
from inference.quality.metrics.answers import Outcome, line_up
from inference.quality.metrics.doubts import check_guessed_task, check_numbering
from inference.quality.metrics.measures import measure
from inference.quality.metrics.tasks import Task, TaskKind
from registry.models import AliasMove, RegisteredModel
from registry.queries.describe import Time, describe_time

# How many of a version's latest hours, and days, are kept.
MAX_HOURS, MAX_DAYS = 72, 366
_MOST_LISTED = 20
_MOST_CANARIES = 20


class LabelledItems(TypedDict):
    """Some labelled items, and the metrics of those that are `evaluated`.

    Left out are those that `failed`, and those `without_output`, whose callers did not ask for the
    prediction. An `unknown` label is a classifier's wrong answer, and is left out of a regression.
    """

    labelled: int
    evaluated: int
    failed: int
    without_output: int
    unknown: int
    metrics: MetricValues


class QualityPeriod(LabelledItems):
    """The items whose requests came in the hour or the day that begins at `time`."""

    time: Time
    logged: int


class VersionQuality(LabelledItems):
    """A version's metrics on all its labelled items, a shadow's copies included."""

    version: int
    logged: int
    task: TaskKind | None
    outputs: list[str]
    positive: str | None
    # The evaluation whose options it is judged with.
    evaluation: str | None
    # The reason for each metric that is absent.
    undefined: dict[str, str]
    notes: list[str]
    hours: list[QualityPeriod]
    days: list[QualityPeriod]


class QualitySide(LabelledItems):
    """One version's side of a canary or a shadow."""

    version: int


class ChallengerQuality(TypedDict):
    """A shadow and its champion on the same items, or a canary and its champion while it ran."""

    kind: Literal["canary", "shadow"]
    alias: str | None
    since: Time | None
    until: Time | None
    champion: QualitySide
    challenger: QualitySide


class LabelCounts(TypedDict):
    """How many labels name one logged item, none, or several items of one version."""

    total: int
    matched: int
    unmatched: int
    ambiguous: int


class Findings(TypedDict):
    """What is stored of one computation."""

    labels: LabelCounts
    versions: list[VersionQuality]
    challengers: list[ChallengerQuality]
    # The keys of the latest few labels that are unmatched, ambiguous or unknown.
    examples: dict[str, list[int]]


class _Judged:
    """One version's labelled items, lined up with their labels."""

    def __init__(self, number: int, task: Task, rows: pa.Table, labels: pa.Array) -> None:
        self.number = number
        self.labels, self.items, self.times, self.is_shadow, ok = (
            rows[name].to_numpy() for name in ("label", "item", "time", "shadow", "ok")
        )
        self.hours = hours_of(rows["time"])
        outputs = {name: rows[OUTPUT + name] for name in task.outputs}
        lacks = {name: ok & column.is_null().to_numpy() for name, column in outputs.items()}
        given = labels.take(self.labels)
        self.answers = self.scored = line_up(task, given, outputs)
        self.without_output = lacks[task.outputs[0]]
        # A caller that asked for the class without the scores still got an answer.
        self.without_scores = lacks[task.outputs[-1]] & ~self.without_output
        if self.without_scores.any():
            self.answers = line_up(replace(task, scores="", ranked=False), given, outputs)

    def measured(self, rows: Array) -> tuple[LabelledItems, dict[str, str]]:
        """Return the counts and metrics of some rows, and why any metric is undefined."""
        answers = self.answers.take(rows)
        values, undefined = measure(answers)
        if self.scored is not self.answers:
            more, undefined = measure(self.scored.take(rows), only=("roc_auc", "log_loss"))
            values |= more
        without_output = int(self.without_output[rows].sum())
        counted: LabelledItems = {
            "labelled": len(answers) - answers.count(Outcome.UNLABELLED),
            "evaluated": int(answers.usable.sum()),
            "failed": answers.count(Outcome.FAILED) - without_output,
            "without_output": without_output,
            "unknown": answers.count(Outcome.UNKNOWN),
            "metrics": values,  # type: ignore[typeddict-item]
        }
        return counted, undefined

    def side(self, chosen: Array) -> QualitySide:
        return {"version": self.number, **self.measured(np.flatnonzero(chosen))[0]}

    def periods(self, logged: Counter[int], hours: int, most: int) -> list[QualityPeriod]:
        """Return the latest periods of so many hours that have labelled items."""
        totals = Counter[int]()
        for hour, count in logged.items():
            totals[hour // hours] += count
        periods = self.hours // hours
        return [
            {
                "time": describe_time(datetime.fromtimestamp(period * hours * 3600, UTC)),
                "logged": totals[period],
                **self.measured(np.flatnonzero(periods == period))[0],
            }
            for period in np.unique(periods)[-most:].tolist()
        ]


def find(model: RegisteredModel, matcher: Matcher) -> Findings:
    """Match the labels to every version's log, and compute the metrics."""
    read: list[tuple[VersionQuality, Judging | None, Matches]] = []
    for version in logged_versions(model.name).reverse():
        entry, judging = _blank(version.number), None
        try:
            judging = judging_of(version)
        except BadRequest as error:
            entry["notes"].append(_cannot_judge(error))
        read.append(
            (entry, judging, matcher.match(version, judging.task.outputs if judging else ()))
        )
    judged: dict[int, _Judged] = {}
    unknown = np.zeros(len(matcher.keys), bool)
    for entry, judging, matches in read:
        if one := _fill(entry, judging, matches, matcher):
            judged[one.number] = one
            unknown[one.labels[one.answers.outcomes == Outcome.UNKNOWN]] = True
    odd = {"unmatched": ~matcher.found, "ambiguous": matcher.ambiguous, "unknown": unknown}
    return {
        "labels": {
            "total": len(matcher.keys),
            "matched": int((matcher.found & ~matcher.ambiguous).sum()),
            "unmatched": int(odd["unmatched"].sum()),
            "ambiguous": int(odd["ambiguous"].sum()),
        },
        "versions": [entry for entry, _, _ in read],
        "challengers": [*_canaries(model, judged), *_shadows(judged)],
        "examples": {
            kind: matcher.keys[mask][-_MOST_LISTED:].tolist() for kind, mask in odd.items()
        },
    }


def _nothing() -> LabelledItems:
    return LabelledItems(labelled=0, evaluated=0, failed=0, without_output=0, unknown=0, metrics={})


def _blank(number: int) -> VersionQuality:
    return {
        "version": number,
        "logged": 0,
        **_nothing(),
        "task": None,
        "outputs": [],
        "positive": None,
        "evaluation": None,
        "undefined": {},
        "notes": [],
        "hours": [],
        "days": [],
    }


def _cannot_judge(error: BadRequest) -> str:
    advice = "; the options of its latest evaluation apply here too" * ("option" in error.message)
    return f"it cannot be judged: {error.message}{advice}"


def _fill(
    entry: VersionQuality, judging: Judging | None, matches: Matches, matcher: Matcher
) -> _Judged | None:
    """Complete a version's entry, and return its items if it has any that can be judged."""
    entry["logged"], notes = matches.logged.total(), entry["notes"]
    rows, matches.rows = matches.rows and matcher.settled(matches.rows), None
    entry["labelled"] = len(rows or ())
    if matches.left_out:
        notes.append(f"its {matches.left_out} oldest labelled items are left out, to save memory")
    if not judging:
        return None
    task = judging.task
    entry["task"], entry["outputs"] = task.kind, list(task.outputs)
    entry["evaluation"] = judging.evaluation
    if not rows:
        return None
    try:
        judged = _Judged(entry["version"], task, rows, matcher.values)
        if not judging.evaluation:
            check_guessed_task(judged.answers, judging.version)
        check_numbering(judged.answers)
    except BadRequest as error:
        notes.append(_cannot_judge(error))
        return None
    counted, undefined = judged.measured(np.arange(len(rows)))
    entry.update(counted)  # type: ignore[typeddict-item]
    answers = judged.answers
    if task.kind == "classification" and not (task.names or task.classes):
        # Such classes are taken from the labels, which are private.
        undefined = {name: why.partition(", and none is")[0] for name, why in undefined.items()}
    entry["undefined"] = undefined
    entry["positive"] = None if answers.positive is None else answers.classes[answers.positive]
    if answers.count(Outcome.UNKNOWN) and not answers.count(Outcome.JUDGED):
        wanted = "a number" if task.kind == "regression" else "one of its classes"
        notes.append(
            f"no label is {wanted}; to say how they relate, evaluate the version with the "
            "options `task` or `classes`"
        )
    if count := int(judged.without_scores.sum()):
        notes.append(f"roc_auc and log_loss leave out {count} items for which no scores were asked")
    entry["hours"] = judged.periods(matches.logged, 1, MAX_HOURS)
    entry["days"] = judged.periods(matches.logged, 24, MAX_DAYS)
    return judged


def _shadows(judged: dict[int, _Judged]) -> Iterator[ChallengerQuality]:
    """Pair the copies that a version ran with the items that other versions answered."""
    for shadow in (each for each in judged.values() if each.is_shadow.any()):
        copied = shadow.items[shadow.is_shadow]
        for champion in (each for each in judged.values() if each is not shadow):
            answered = ~champion.is_shadow & np.isin(champion.items, copied)
            if answered.any():
                copies = shadow.is_shadow & np.isin(shadow.items, champion.items[answered])
                yield {
                    "kind": "shadow",
                    "alias": None,
                    "since": None,
                    "until": None,
                    "champion": champion.side(answered),
                    "challenger": shadow.side(copies),
                }


def _canaries(model: RegisteredModel, judged: dict[int, _Judged]) -> Iterator[ChallengerQuality]:
    """Compare what each side answered while a canary ran, the latest canary first."""
    kinds = AliasMove.Kind
    moves = model.moves.filter(
        status=AliasMove.Status.DONE,
        kind__in=(kinds.CANARY, kinds.CANARY_END, kinds.CANARY_ROLLBACK),
    )
    # A change of its share goes on with the same canary.
    running: dict[tuple[str, int], AliasMove] = {}
    runs: list[tuple[AliasMove, datetime | None]] = []
    for move in moves.order_by("finished_at", "pk"):
        if move.kind == kinds.CANARY:
            running.setdefault((move.alias, move.candidate), move)
        elif start := running.pop((move.alias, move.candidate), None):
            runs.append((start, move.finished_at))
    runs += [(start, None) for start in running.values()]

    def side(number: int, since: datetime, until: datetime | None) -> QualitySide:
        if not (one := judged.get(number)):
            return {"version": number, **_nothing()}
        chosen = ~one.is_shadow & (one.times >= _as_numpy(since))
        return one.side(chosen & (one.times < _as_numpy(until)) if until else chosen)

    for start, until in runs[::-1][:_MOST_CANARIES]:
        since = start.finished_at or start.created_at
        sides = [side(number, since, until) for number in (start.to_number, start.candidate)]
        if any(each["labelled"] for each in sides):
            yield {
                "kind": "canary",
                "alias": start.alias,
                "since": describe_time(since),
                "until": describe_time(until) if until else None,
                "champion": sides[0],
                "challenger": sides[1],
            }


def _as_numpy(time: datetime) -> np.datetime64:
    return np.datetime64(time.astimezone(UTC).replace(tzinfo=None), "us")
