"""Counts each key's items and compute time among a version's counts, and hands them over once."""

import os
from collections import Counter
from collections.abc import Mapping
from datetime import date, timedelta
from typing import NamedTuple

import redis

from batchline.store.scripts import Script

_USAGE = Script("usage")


class Used(NamedTuple):
    """Names what was counted: a day in UTC, a model, and the key of the queue's entries."""

    day: date
    model: str
    key: str


class UsageBatch(NamedTuple):
    """What a Redis has counted since the batch before. Its `id` tells a repeat."""

    id: str
    items: Counter[Used]
    microseconds: Counter[Used]


def count_items(counts: Counter[str], key: str, items: int) -> None:
    counts[f"use:items:{key}"] += items


def share_time(counts: Counter[str], items: Mapping[str, int], seconds: float) -> None:
    """Divide the time of one run among keys, in proportion to their `items` in it."""
    total = sum(items.values())
    for key, count in items.items():
        counts[f"use:us:{key}"] += round(seconds * 1e6 * count / total)


def take_usage(client: redis.Redis) -> UsageBatch | None:
    """Return the next batch, if there is one. It is returned again until `forget_usage`."""
    reply = _USAGE.run(client, {"take": os.urandom(16).hex()})
    fields = {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}
    if not fields:
        return None
    batch = UsageBatch(fields.pop("id").decode(), Counter(), Counter())
    for field, amount in fields.items():
        day, version, counted = field.split(" ", 2)
        _, kind, key = counted.split(":", 2)
        used = Used(date(1970, 1, 1) + timedelta(int(day)), version.partition("@")[0], key)
        (batch.items if kind == "items" else batch.microseconds)[used] += int(amount)
    return batch


def forget_usage(client: redis.Redis, batch: UsageBatch) -> None:
    _USAGE.run(client, {"forget": batch.id})
