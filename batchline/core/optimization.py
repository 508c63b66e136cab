"""Defines the report of an optimization, and its table for the admin and the command line.

Anyone who may view a version reads its report, so a report holds no value of any row.
"""

from typing import Literal

import msgspec

from batchline.core.formatting import NOTHING, amount, duration

REPORT_FORMAT = 1
HEADS = ("Candidate", "Verdict", "Lone item", "Items/s", "Gain", "Memory", "Difference")

Verdict = Literal["original", "chosen", "faster", "not faster", "rejected", "skipped"]


class Deviation(msgspec.Struct):
    """How a candidate's outputs differ from the original's, over items that both answered."""

    items: int = 0
    # How many differ by more than rounding, and how many of those have another label.
    changed: int = 0
    labels_changed: int = 0
    # The largest absolute difference of any float.
    largest: float = 0
    # Between the two embeddings of each item.
    mean_cosine: float | None = None
    least_cosine: float | None = None

    def __str__(self) -> str:
        parts = [f"largest {self.largest:.2g}"]
        if self.labels_changed:
            parts.append(f"{self.labels_changed:,} of {self.items:,} labels changed")
        if self.mean_cosine is not None:
            parts.append(f"mean cosine {self.mean_cosine:.4f}, least {self.least_cosine:.4f}")
        return ", ".join(parts)


class CandidateReport(msgspec.Struct):
    """What became of one candidate, or the figures of the original. None was not measured."""

    name: str
    verdict: Verdict
    reason: str = ""
    # Whether it gave the original's answer to every item, within rounding.
    exact: bool | None = None
    latency_ms: float | None = None
    items_per_second: float | None = None
    # How many times faster than the original it was, in the same rounds.
    latency_gain: float | None = None
    throughput_gain: float | None = None
    # In a process of its own, on the host and on the GPU.
    memory_bytes: int | None = None
    device_bytes: int | None = None
    # On the real rows, and on the made-up ones.
    difference: Deviation | None = None
    made_up_difference: Deviation | None = None
    notes: tuple[str, ...] = ()

    def cells(self) -> tuple[str, ...]:
        """Return its row of the table that has `HEADS`."""
        gains = f"{amount(self.latency_gain)}x lone, {amount(self.throughput_gain)}x batched"
        sizes = ((self.memory_bytes, ""), (self.device_bytes, " on the GPU"))
        memory = ", ".join(f"{amount(size / 2**20)} MiB{where}" for size, where in sizes if size)
        return (
            self.name,
            self.verdict,
            duration(self.latency_ms),
            amount(self.items_per_second),
            gains if self.latency_gain else NOTHING,
            memory or NOTHING,
            self.how_it_differs(),
        )

    def remarks(self) -> list[str]:
        """Return the sentences that go below the table."""
        return [f"{self.name}: {text}" for text in (self.reason, *self.notes) if text]

    def how_it_differs(self) -> str:
        """Describe its differences on the real and the made-up rows."""
        real, made_up = self.difference, self.made_up_difference
        if self.exact:
            return f"exact (largest {max(each.largest for each in (real, made_up) if each):.2g})"
        parts = [str(real)] if real else []
        if made_up and made_up.changed:
            parts.append(f"{made_up.changed:,} of {made_up.items:,} made-up rows differ")
        return "; ".join(parts) or NOTHING


class OptimizationReport(msgspec.Struct):
    """What an optimization tried and found. The original comes first among the candidates."""

    summary: str
    # The name of the candidate that became a version.
    chosen: str | None = None
    candidates: list[CandidateReport] = []
    # How many items were checked, by where they came from.
    checked: dict[str, int] = {}
    # Where it was measured, such as "cpu, 8 cores".
    device: str = ""
    notes: list[str] = []

    def remarks(self) -> list[str]:
        """Return the sentences that go below the table."""
        said = [text for candidate in self.candidates for text in candidate.remarks()]
        if self.checked:
            counts = ", ".join(f"{source} ({count:,})" for source, count in self.checked.items())
            said.append(f"Checked on {counts}.")
            said.append(f"Timed on one instance ({self.device}), without the queue or HTTP.")
        return said + self.notes
