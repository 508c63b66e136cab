"""Records what each step of a pipeline took and gave for each item, and when."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchline.codecs.native.errors import error_fields
from batchline.codecs.tensors import json_tensors
from batchline.core.data.items import Block, Items


class Trace:
    """The record of one request's steps, for a caller who asked for it with `trace`.

    `steps` maps each step's path to its version. Times are on the monotonic clock.
    """

    def __init__(self, steps: Mapping[str, str], start: float) -> None:
        self._steps = steps
        self._start = start
        self._visits: dict[tuple[int, str], dict[str, Any]] = {}

    def began(self, step: str, blocks: Sequence[Block], now: float) -> None:
        for index, inputs in _rows(blocks):
            self._visits[index, step] = {
                "status": "unfinished",
                "started_ms": self._ms(now),
                "inputs": inputs,
            }

    def ended(self, step: str, results: Items, now: float) -> None:
        endings = [
            (i, {"status": "ok", "outputs": outputs}) for i, outputs in _rows(results.blocks)
        ]
        endings += [
            (index, {"status": "error", "error": error_fields(error)})
            for index, error in results.errors.items()
        ]
        for index, ending in endings:
            visit = self._visits.setdefault((index, step), {"started_ms": self._ms(now)})
            visit |= {"ended_ms": self._ms(now), **ending}

    def of(self, index: int) -> list[dict[str, Any]]:
        """Return one item's entry for every step, ready for `json_tensors.encode`."""
        return [
            {"step": step, "version": version, "status": "not_run"}
            | self._visits.get((index, step), {})
            for step, version in self._steps.items()
        ]

    def _ms(self, now: float) -> float:
        return round((now - self._start) * 1000, 3)


def _rows(blocks: Sequence[Block]) -> list[tuple[int, dict[str, Any]]]:
    rows = []
    for block in blocks:
        columns = {name: json_tensors.writable(array) for name, array in block.tensors.items()}
        for row, index in enumerate(block.indexes):
            rows.append((index, {name: column[row] for name, column in columns.items()}))
    return rows
