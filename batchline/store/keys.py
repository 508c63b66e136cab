"""The names of Redis keys that Python uses. `lua/shared.lua` lists them all, with their bounds."""

from typing import Literal

# The digit is the format version of the key layout.
PREFIX = "bl1:"
COUNTED = f"{PREFIX}counted"
CELERY_PREFIX = f"{PREFIX}celery:"
# How long replies wait for a web process. `lua/shared.lua` has the same.
REPLY_MS = b"30000"

Lane = Literal["live", "background", "shadow"]


def queue_name(uid: str, lane: Lane) -> str:
    return f"{uid}:{lane}"


def entries(queue: str) -> str:
    return f"{PREFIX}queue:{queue}:entries"


def ready(pool: str, lane: Lane) -> str:
    return f"{PREFIX}pool:{pool}:ready:{lane}"


def blob(token: str) -> str:
    return f"{PREFIX}blob:{token}"


def request(request_id: str) -> str:
    return f"{PREFIX}request:{request_id}"


def idempotency(name: str) -> str:
    return f"{PREFIX}idempotency:{name}"


def replies(address: str) -> str:
    return f"{PREFIX}replies:{address}"


def wake(consumer: str) -> str:
    return f"{PREFIX}wake:{consumer}"


def counters(version: str) -> str:
    return f"{PREFIX}counters:{version}"


def load_deaths(uid: str) -> str:
    return f"{PREFIX}load-deaths:{uid}"
