"""Writes figures and tables as Markdown, and reads and replaces a page's marked sections."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import BenchmarkFailed


def number(value: float) -> str:
    """Three significant digits, or the whole number if that has more."""
    if isinstance(value, int) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def spread(values: Sequence[float]) -> str:
    """The median of the rounds, then the lowest and the highest."""
    middle = number(statistics.median(values))
    if len(values) == 1:
        return middle
    return f"{middle} ({number(min(values))} to {number(max(values))})"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    lines.insert(1, "|---" * len(head) + "|")
    return "\n".join(lines)


def read_tables(text: str) -> list[list[list[str]]]:
    """Return each table that `table` wrote in a text, as rows of cells, the head first."""
    found = (block.splitlines() for block in text.split("\n\n") if block.startswith("| "))
    return [[line[2:-2].split(" | ") for line in (head, *rows)] for head, _, *rows in found]


def read_section(page: str, name: str) -> str:
    """Return what stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    return page.partition(f"<!-- {name} -->")[2].partition(f"<!-- /{name} -->")[0].strip()


def rewrite(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- /NAME -->`, and nothing else."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    content, count = pattern.subn(lambda _: f"{start}\n{text}\n{end}", page.read_text())
    if count != 1:
        raise BenchmarkFailed(f"{page} must hold {start} and {end} once")
    page.write_text(content)
