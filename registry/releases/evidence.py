"""Reports how a canary or a shadow is doing, as plain data for the API, CLI and admin."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypedDict, TypeVar

from msgspec.structs import asdict
from redis import Redis

from batchline.core.names import parse_ref
from batchline.core.releases.comparison import Case, label_output, percentile
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.telemetry.experiment_counts import (
    Pair,
    forget_comparison,
    read_arms,
    read_comparison,
    read_tally,
)
from registry.models import Challenger, ModelVersion
from registry.queries.describe import Time, describe_time
from registry.redis_client import shared_redis
from registry.versions.resolve import find_version

T = TypeVar("T")


class TallyData(TypedDict):
    """The counts of a canary's recent traffic."""

    requests: int
    items: int
    errors: int
    slow: int


class ArmData(TypedDict):
    """How the requests went that one version was given, since the canary last changed.

    `refused` counts, by code, the requests of which nothing ran. `items` and `errors` are those of
    the other requests.
    """

    version: int
    requests: int
    refused: dict[str, int]
    refused_percent: float | None
    items: int
    errors: dict[str, int]
    error_percent: float | None
    p50_ms: float | None
    p95_ms: float | None


class ArmsData(TypedDict):
    """The two sides of a canary."""

    champion: ArmData
    canary: ArmData


class ChallengerData(TypedDict):
    """A running canary or shadow.

    `terms` is its policy. `recent` and `arms` are null for a shadow, and while Redis cannot be
    reached.
    """

    model: str
    alias: str
    kind: str
    champion: int
    version: int
    terms: dict[str, Any]
    recent: TallyData | None
    arms: ArmsData | None
    changed_by: str
    changed_at: Time


class SideData(TypedDict):
    """The errors and latency of one of the two versions in a comparison."""

    version: int
    errors: dict[str, int]
    error_percent: float | None
    p50_ms: float | None
    p95_ms: float | None


class LabelsData(TypedDict):
    """The share of items on which two versions predict the same label."""

    output: str
    items: int
    agreement_percent: float


class OutputData(TypedDict):
    """The difference between two versions' values of one output."""

    name: str
    items: int
    identical_percent: float
    mean_difference: float | None
    largest_difference: float | None
    unmeasured: int


class CaseData(TypedDict):
    """An example item on which the challenger differed from the champion, or failed."""

    request_id: str
    index: int
    champion: dict[str, str]
    challenger: dict[str, str] | None
    error: str | None
    label_differs: bool
    largest_difference: float | None
    item: dict[str, Any] | None


class ComparisonData(TypedDict):
    """A comparison of two versions on the items that shadows ran on both."""

    model: str
    since: Time | None
    items: int
    dropped: int
    champion: SideData
    challenger: SideData
    labels: LabelsData | None
    outputs: list[OutputData]
    differing: list[CaseData]
    failing: list[CaseData]


def describe_challenger(row: Challenger) -> ChallengerData:
    recent: Any = None
    arms: ArmsData | None = None
    if row.kind == Challenger.Kind.CANARY:
        with suppress(*REDIS_ERRORS):
            recent = asdict(read_tally(shared_redis(), row.uid))
            counts = read_arms(shared_redis(), row.uid)
            arms = {
                "champion": _arm(row.alias.version, counts.get("champion", {})),
                "canary": _arm(row.version, counts.get("canary", {})),
            }
    return {
        "model": row.alias.model.name,
        "alias": row.alias.name,
        "kind": row.kind,
        "champion": row.alias.version.number,
        "version": row.version.number,
        "terms": row.terms,
        "recent": recent,
        "arms": arms,
        "changed_by": row.changed_by,
        "changed_at": describe_time(row.changed_at),
    }


def find_pair(model: str, champion: str, challenger: str) -> tuple[ModelVersion, ModelVersion]:
    """Return the champion and the challenger. Each is named by a version number or an alias."""
    old, new = (find_version(parse_ref(f"{model}@{target}")) for target in (champion, challenger))
    return old, new


def compare(champion: ModelVersion, challenger: ModelVersion) -> ComparisonData:
    """Return what shadows have measured for this pair of versions, under any alias.

    If no shadow has run, the comparison has zero items.
    """
    figures, cases = _call_store(read_comparison, champion, challenger)
    # By measure, then by detail, which is "" for a measure that has none.
    sums: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for field, value in figures.items():
        measure, _, detail = field.partition(":")
        sums[measure][detail] = value
    items, since = int(figures.get("items", 0)), figures.get("since")
    signature = champion.inspection.caller_signature
    labels: LabelsData | None = None
    if (label := label_output(signature)) and (labelled := int(figures.get("labelled", 0))):
        agreement = 100 * figures["agreed"] / labelled
        labels = {"output": label.name, "items": labelled, "agreement_percent": agreement}
    return {
        "model": champion.model.name,
        "since": describe_time(datetime.fromtimestamp(since / 1000, UTC)) if since else None,
        "items": items,
        "dropped": int(figures.get("dropped", 0)),
        "champion": _side(champion, items, sums["champion_errors"], sums["champion_ms"]),
        "challenger": _side(challenger, items, sums["challenger_errors"], sums["challenger_ms"]),
        "labels": labels,
        "outputs": [_output(o.name, sums) for o in signature.outputs if o.name in sums["compared"]],
        "differing": [_case(*case) for case in cases["differing"]],
        "failing": [_case(*case) for case in cases["failing"]],
    }


def forget(champion: ModelVersion, challenger: ModelVersion) -> None:
    """Delete a comparison and its saved inputs. A shadow that still runs begins a new one."""
    _call_store(forget_comparison, champion, challenger)


def _call_store(
    call: Callable[[Redis, Pair], T], champion: ModelVersion, challenger: ModelVersion
) -> T:
    try:
        return call(shared_redis(), Pair(champion.uid, challenger.uid))
    except REDIS_ERRORS as error:
        raise unavailable(error) from error


def _arm(version: ModelVersion, counts: dict[str, dict[str, int]]) -> ArmData:
    requests, items = (sum(counts.get(name, {}).values()) for name in ("requests", "items"))
    refused, errors, latencies = (counts.get(name, {}) for name in ("refused", "errors", "ms"))
    return {
        "version": version.number,
        "requests": requests,
        "refused": refused,
        "refused_percent": 100 * sum(refused.values()) / requests if requests else None,
        "items": items,
        "errors": errors,
        "error_percent": 100 * sum(errors.values()) / items if items else None,
        "p50_ms": percentile(latencies, 0.5),
        "p95_ms": percentile(latencies, 0.95),
    }


def _side(
    version: ModelVersion, items: int, errors: dict[str, float], latencies: dict[str, float]
) -> SideData:
    return {
        "version": version.number,
        "errors": {code: int(count) for code, count in sorted(errors.items())},
        "error_percent": 100 * sum(errors.values()) / items if items else None,
        "p50_ms": percentile(latencies, 0.5),
        "p95_ms": percentile(latencies, 0.95),
    }


def _output(name: str, sums: dict[str, dict[str, float]]) -> OutputData:
    items, measured = sums["compared"][name], sums["measured"].get(name)
    return {
        "name": name,
        "items": int(items),
        "identical_percent": 100 * sums["identical"].get(name, 0) / items,
        "mean_difference": sums["difference"][name] / measured if measured else None,
        "largest_difference": sums["largest"].get(name),
        "unmeasured": int(sums["unmeasured"].get(name, 0)),
    }


def _case(case: Case, item: dict[str, Any] | None) -> CaseData:
    result = case.challenger
    return {
        "request_id": case.request_id,
        "index": case.index,
        "champion": case.champion,
        "challenger": None if isinstance(result, str) else result,
        "error": result if isinstance(result, str) else None,
        "label_differs": case.label_differs,
        "largest_difference": case.largest_difference,
        "item": item,
    }
