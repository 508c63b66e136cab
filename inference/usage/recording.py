"""Moves the use that workers have counted from each Redis into the database, exactly once."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from batchline.store.telemetry.usage import UsageBatch, forget_usage, take_usage
from inference.models import DailyUse, UsageReceipt
from inference.usage.accounts import Accounts
from registry.models import Installation
from registry.redis_client import ask_each, redis_at

KEPT = timedelta(days=800)
# A Redis may come back with a batch that it had been told to forget.
_RECEIPTS_KEPT = timedelta(days=7)
_IDENTITY = ("day", "team", "model", "key")


def record() -> None:
    """Add the latest counts to the daily totals. A Redis that is away keeps its own for later."""
    for url, batch in ask_each(take_usage).items():
        if isinstance(batch, UsageBatch):
            _add(batch)
            forget_usage(redis_at(url), batch)


def prune() -> None:
    now = timezone.now()
    DailyUse.objects.filter(day__lt=(now - KEPT).date()).delete()
    UsageReceipt.objects.filter(created_at__lt=now - _RECEIPTS_KEPT).delete()


@transaction.atomic
def _add(batch: UsageBatch) -> None:
    Installation.lock()
    if not UsageReceipt.objects.get_or_create(batch=batch.id)[1]:
        return
    accounts, counted = Accounts(), batch.items.keys() | batch.microseconds.keys()
    stored = DailyUse.objects.filter(
        day__in={used.day for used in counted}, model__in={used.model for used in counted}
    )
    before = {row[:4]: row[4:] for row in stored.values_list(*_IDENTITY, "items", "microseconds")}
    rows: dict[tuple[object, ...], DailyUse] = {}
    for used in counted:
        # A job's key ends in its owner's.
        team, key = accounts.of(used.key.rpartition("/")[2], used.model)
        identity = used.day, team, used.model, key
        if identity not in rows:
            row = rows[identity] = DailyUse(day=used.day, team=team, model=used.model, key=key)
            row.items, row.microseconds = before.get(identity, (0, 0))
        rows[identity].items += batch.items[used]
        rows[identity].microseconds += batch.microseconds[used]
    DailyUse.objects.bulk_create(
        rows.values(),
        update_conflicts=True,
        unique_fields=_IDENTITY,
        update_fields=["items", "microseconds"],
    )
