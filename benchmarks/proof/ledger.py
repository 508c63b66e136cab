"""Judges what callers were told about items whose right answers are known.

- Lost: an item that was sent and never got its right result. An error, a request that vanished
  and a call that was never answered all count.
- Doubled: an item that was given two different results under one request, or whose request was
  given two ids under one idempotency key.
- Crossed: an item in whose place stood another item's id, or outputs that are not its own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.proof.model import answer

Result = Mapping[str, Any]


def is_right(item: int, result: Result) -> bool:
    return bool(result["id"] == str(item) and result.get("outputs", {}).get("y") == answer(item))


class Ledger:
    def __init__(self) -> None:
        self.doubled: set[int] = set()
        self.crossed: set[int] = set()
        self.sent = 0
        self._open: dict[int, str] = {}
        self._failed: dict[int, str] = {}
        self._results: dict[int, int] = {}
        self._request_ids: dict[range, str] = {}

    @property
    def lost(self) -> dict[int, str]:
        """Each item that has no right result, with the last thing known of it."""
        return self._open | self._failed

    @property
    def clean(self) -> bool:
        return not (self.lost or self.doubled or self.crossed)

    def send(self, items: range) -> None:
        self.sent += len(items)
        self._open.update(dict.fromkeys(items, "no result"))

    def accept(self, items: range, request_id: str) -> None:
        if self._request_ids.setdefault(items, request_id) != request_id:
            self.doubled.update(items)

    def fail(self, items: Sequence[int], reason: str) -> None:
        """The server gave up on these, or forgot them. That loses even one that was answered."""
        self._failed.update(dict.fromkeys(items, reason))

    def read(self, items: range, results: Sequence[Result]) -> None:
        """Record one reply. A request may be read any number of times."""
        if len(results) != len(items):
            self.crossed.update(items)
            return
        for item, result in zip(items, results, strict=True):
            if result["status"] == "pending":
                if item in self._results:
                    self.doubled.add(item)
                continue
            digest = hash(repr(result))
            if self._results.setdefault(item, digest) != digest:
                self.doubled.add(item)
            if is_right(item, result):
                self._open.pop(item, None)
            elif result["status"] == "ok" or result["id"] != str(item):
                self.crossed.add(item)
            elif item in self._open:
                self._open[item] = result["error"]["code"]

    def __str__(self) -> str:
        reasons = ", ".join(f"{n} {why}" for why, n in Counter(self.lost.values()).most_common())
        return (
            f"of {self.sent:,} items, {len(self.lost)} lost{f' ({reasons})' if reasons else ''}, "
            f"{len(self.doubled)} doubled and {len(self.crossed)} crossed"
        )
