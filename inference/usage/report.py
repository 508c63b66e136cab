"""Reports the items, the compute time and the stored bytes of each team and each key."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from typing import TypedDict

from django.db import OperationalError
from django.db.models import Sum
from django.utils import timezone

from batchline.core.errors import BadRequest
from batchline.store.connection import REDIS_ERRORS
from inference.models import DailyUse, LogFile
from inference.usage import recording
from inference.usage.accounts import NO_TEAM, Account, Accounts
from inference.usage.job_storage import cap_of, job_bytes
from registry.models import ApiKey, Dataset, Evaluation, ModelVersion, Team
from registry.teams.reach import EVERYTHING, Reach

DEFAULT_DAYS = 30


class Use(TypedDict):
    """What was run in the report's days, and what is stored now. `team` is null for no team."""

    team: str | None
    items: int
    compute_seconds: float
    stored_bytes: int


class TeamUse(Use):
    """The use of a team. `stored_bytes` is the sum of its four kinds of files."""

    version_bytes: int
    evaluation_bytes: int
    log_bytes: int
    job_bytes: int
    max_job_bytes: int | None


class KeyUse(Use):
    """The use of a key that counts for one team. It stores only jobs.

    `key` and `prefix` are null for the use that has no key, or one that the caller may not see.
    """

    key: str | None
    prefix: str | None


class UsageReport(TypedDict):
    """Use from the day `since` to the end of the day `until`, in UTC, the largest first."""

    since: str
    until: str
    teams: list[TeamUse]
    keys: list[KeyUse]


def usage_report(
    reach: Reach = EVERYTHING, since: date | None = None, until: date | None = None, model: str = ""
) -> UsageReport:
    """Return the use that is within reach, of all models or of one."""
    until = until or timezone.now().date()
    since = since or until - min(timedelta(DEFAULT_DAYS - 1), until - date.min)
    if since > until:
        raise BadRequest(f"{since} is after the last day, {until}", "since")
    # The totals so far can be read without Redis, and from a database that takes no writes.
    with suppress(OperationalError, *REDIS_ERRORS):
        recording.record()
    keys = {key.prefix: key for key in ApiKey.objects.all() if reach.covers_key(key)}
    teams = defaultdict[int, Counter[str]](Counter)
    by_key = defaultdict[Account, Counter[str]](Counter)
    for account, name, amounts in _amounts(since, until):
        if model in ("", name) and _is_within(reach, account, name):
            teams[account.team].update(amounts)
            if amounts.keys() & {"items", "job_bytes"}:
                by_key[account if account.key in keys else account._replace(key="")].update(amounts)
    names = dict(Team.objects.values_list("pk", "name"))

    def use(team: int, amounts: Counter[str]) -> Use:
        return {
            "team": names.get(team, f"deleted team {team}") if team else None,
            "items": amounts["items"],
            "compute_seconds": amounts["microseconds"] / 1e6,
            "stored_bytes": sum(size for kind, size in amounts.items() if kind.endswith("_bytes")),
        }

    of_teams: list[TeamUse] = [
        {
            **use(team, amounts),
            "version_bytes": amounts["version_bytes"],
            "evaluation_bytes": amounts["evaluation_bytes"],
            "log_bytes": amounts["log_bytes"],
            "job_bytes": amounts["job_bytes"],
            "max_job_bytes": cap_of(names[team]) if team in names else None,
        }
        for team, amounts in teams.items()
    ]
    of_keys: list[KeyUse] = [
        {"key": keys[key].name if key else None, "prefix": key or None, **use(team, amounts)}
        for (team, key), amounts in by_key.items()
    ]
    return {
        "since": since.isoformat(),
        "until": until.isoformat(),
        "teams": sorted(of_teams, key=_size, reverse=True),
        "keys": sorted(of_keys, key=_size, reverse=True),
    }


def _amounts(since: date, until: date) -> Iterator[tuple[Account, str, dict[str, int]]]:
    """Yield all that was run in these days or is stored now, with its account and its model."""
    days = DailyUse.objects.filter(day__range=(since, until)).values_list("team", "key", "model")
    for team, key, model, items, time in days.annotate(Sum("items"), Sum("microseconds")):
        yield Account(team, key), model, {"items": items, "microseconds": time}
    accounts = Accounts()
    for key, model, size in job_bytes():
        yield accounts.of(key, model), model, {"job_bytes": size}
    for kind, table, name, artifact in (
        ("version_bytes", ModelVersion, "model__name", "artifact"),
        ("evaluation_bytes", Dataset, "model__name", "artifact"),
        ("evaluation_bytes", Evaluation, "version__model__name", "results"),
    ):
        rows = table.objects.exclude(**{artifact: None}).order_by()
        # Versions that differ only in their config share their files.
        for model, _, size in rows.values_list(name, artifact, f"{artifact}__size").distinct():
            yield accounts.of("", model), model, {kind: size}
    for model, size in LogFile.objects.values_list("version__model__name").annotate(Sum("size")):
        yield accounts.of("", model), model, {"log_bytes": size}


def _is_within(reach: Reach, account: Account, model: str) -> bool:
    """Return whether some use may be shown. A team sees its own, even of another team's model."""
    if account.team == NO_TEAM:
        return reach.may_use(model)
    return reach.covers(account.team) and (not reach.models or model in reach.models)


def _size(use: Use) -> tuple[float, int]:
    return use["compute_seconds"], use["stored_bytes"]
