"""Sums what all web processes have seen of a canary, and of a shadow beside its champion."""

from collections import Counter
from typing import Any, Literal, NamedTuple

import msgspec
import redis

from batchline.core.config.version_config import DAY_MS
from batchline.core.releases.comparison import MAX_CASES, Case, Evidence, as_sent
from batchline.core.releases.policies import Tally
from batchline.store.keys import PREFIX
from batchline.store.scripts import Script

WINDOW_MS = 60_000
# Counted from the last addition. It is no less than the longest that inputs may be kept.
_KEEP_MS = 7 * DAY_MS

Arm = Literal["champion", "canary"]
# By arm, then by measure and detail, such as ("errors", "model_error") or ("requests", "").
ArmCounts = dict[Arm, Counter[tuple[str, str | int]]]

_CANARY = Script("canary")
_COMPARISON = Script("comparison")


class Pair(NamedTuple):
    """The uids of the two versions that a comparison is between."""

    champion: str
    challenger: str

    @property
    def key(self) -> str:
        return f"{PREFIX}comparison:{self.champion}:{self.challenger}"


class Recorded(NamedTuple):
    """A comparison as Redis holds it.

    `figures` has the sums and peaks of all the evidence, and `since` in Unix milliseconds.
    """

    figures: dict[str, float]
    # By kind, highest rank first, each with its item if that is kept.
    cases: dict[str, list[tuple[Case, dict[str, Any] | None]]]


def add_tally(client: redis.Redis, uid: str, tally: Tally, min_requests: int) -> Tally:
    """Add to a canary's tally, and return the sums of its last one or two windows."""
    args = {
        "uid": uid,
        "names": Tally.__struct_fields__,
        "amounts": msgspec.structs.astuple(tally),
        "window_ms": WINDOW_MS,
        "min_requests": min_requests,
        "keep_ms": _KEEP_MS,
    }
    return Tally(*_CANARY.run(client, args))


def read_tally(client: redis.Redis, uid: str) -> Tally:
    fields: Any = client.hgetall(f"{PREFIX}canary:{uid}")
    return Tally(
        *(
            sum(int(fields.get(f"{window}{name}".encode(), 0)) for window in ("", "before:"))
            for name in Tally.__struct_fields__
        )
    )


def add_arms(client: redis.Redis, uid: str, arms: ArmCounts) -> None:
    """Add to the counts of a canary's two arms, which have no window."""
    key, at_once = f"{PREFIX}canary:{uid}:arms", client.pipeline()
    for arm, counts in arms.items():
        for (measure, detail), count in counts.items():
            at_once.hincrby(key, f"{arm}:{measure}:{detail}", count)
    at_once.pexpire(key, _KEEP_MS)
    at_once.execute()


def read_arms(client: redis.Redis, uid: str) -> dict[str, dict[str, dict[str, int]]]:
    """Return a canary's counts by arm, measure and detail. What is absent was never counted."""
    fields: Any = client.hgetall(f"{PREFIX}canary:{uid}:arms")
    arms: dict[str, dict[str, dict[str, int]]] = {}
    for field, count in sorted(fields.items()):
        arm, measure, detail = field.decode().split(":")
        arms.setdefault(arm, {}).setdefault(measure, {})[detail] = int(count)
    return arms


def add_evidence(client: redis.Redis, pair: Pair, evidence: Evidence, keep_inputs_ms: int) -> None:
    """Add evidence to a comparison.

    Inputs are kept only for the items on a list of cases, and go when the item leaves its list.
    """
    items, lists = {}, {}
    for kind, candidates in evidence.candidates.items():
        cases = []
        for rank, case, item in candidates:
            id = f"{case.request_id}-{case.index}"
            items[id] = item
            cases.append({"id": id, "rank": rank, "text": _json(case)})
        lists[kind] = {"limit": MAX_CASES[kind], "cases": cases}
    args = {"sums": evidence.sums, "peaks": evidence.peaks, "lists": lists}
    listed = _COMPARISON.run(client, args | {"key": pair.key, "keep_ms": _KEEP_MS})
    if listed and keep_inputs_ms:
        kept = {id: _json(sent) for id in map(bytes.decode, listed) if (sent := as_sent(items[id]))}
        _COMPARISON.run(client, {"key": pair.key, "kept": kept, "keep_ms": keep_inputs_ms})


def read_comparison(client: redis.Redis, pair: Pair) -> Recorded:
    at_once = client.pipeline()
    at_once.hgetall(pair.key)
    at_once.hgetall(f"{pair.key}:cases")
    for kind in MAX_CASES:
        at_once.zrange(f"{pair.key}:{kind}", 0, -1, desc=True)
    figures, texts, *lists = at_once.execute()
    kept: Any = texts and client.mget([_inputs_key(pair, id) for id in texts])
    cases = {
        id: (msgspec.json.decode(text, type=Case), item and msgspec.json.decode(item))
        for (id, text), item in zip(texts.items(), kept, strict=True)
    }
    return Recorded(
        {name.decode(): float(value) for name, value in figures.items()},
        {kind: [cases[id] for id in ids] for kind, ids in zip(MAX_CASES, lists, strict=True)},
    )


def forget_comparison(client: redis.Redis, pair: Pair) -> None:
    """Delete a comparison, with the inputs that it kept."""
    _COMPARISON.run(client, {"key": pair.key, "forget": list(MAX_CASES)})


def _inputs_key(pair: Pair, id: bytes) -> str:
    return f"{pair.key}:inputs:{id.decode()}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
