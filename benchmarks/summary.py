"""Writes the short tables and charts of docs/benchmarks.md and the README from the full tables.

Every `--write` runs this, and so does `python -m benchmarks.summary`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks import chart
from benchmarks.markdown import read_section, read_tables, rewrite, table

DOCS = Path(__file__).parents[1] / "docs"
TABLES_PAGE = DOCS / "benchmark-tables.md"
SUMMARY_PAGE = DOCS / "benchmarks.md"
README = DOCS.parent / "README.md"
CHARTS = DOCS / "charts"
_SPREAD = re.compile(r" \([\d,.]+ to [\d,.]+\)$")


@dataclass(frozen=True)
class Excerpt:
    """The part of one benchmark's report that the summary shows."""

    # The position of a table in the report, and of the columns to keep. None keeps all.
    table: int = 0
    columns: tuple[int, ...] | None = None
    # The chart has a bar for each row in each of these columns, counted among those kept.
    charted: tuple[int, ...] = ()
    # How many of the first kept columns name a row.
    labels: int = 1


_EXCERPTS = {
    "penguins": Excerpt(charted=(2,)),
    # It draws its own chart, with every round's figure.
    "speed": Excerpt(),
    "frames": Excerpt(),
    "embeddings": Excerpt(charted=(1,)),
    "rerank": Excerpt(),
    "generation": Excerpt(charted=(1,)),
    "prefix_cache": Excerpt(),
    "schemas": Excerpt(table=-1),
    "gguf": Excerpt(),
    "log_rate": Excerpt(columns=(0, 1, 2)),
    "speech": Excerpt(charted=(1,)),
    "jobs": Excerpt(table=1, charted=(1,)),
    "pipelines": Excerpt(columns=(0, 1, 2), charted=(1, 2)),
    "scaling": Excerpt(charted=(1,)),
    "side_by_side": Excerpt(table=-1),
    "growth": Excerpt(charted=(1, 2)),
    "redis_cost": Excerpt(columns=(0, 1, 2, 4), charted=(3,), labels=3),
    "overload": Excerpt(columns=(0, 1, 2, 4), charted=(2, 3)),
    "large_calls": Excerpt(charted=(5,)),
    "chaos": Excerpt(),
    "rolling": Excerpt(),
}
# The README's tables, and how the headings of the columns that it keeps begin.
_IN_README: dict[str, str | tuple[str, ...]] = {
    "penguins": "",
    "embeddings": "",
    "speed": ("server", "`tiny` x64", "`wide`"),
}


def summarise(name: str, tables_page: str) -> tuple[str, str]:
    """Return a benchmark's short table of medians, and its chart, which may be empty."""
    excerpt = _EXCERPTS[name]
    tables = read_tables(read_section(tables_page, name))
    if not tables:
        return "Not measured yet.", ""
    full = tables[excerpt.table]
    columns = excerpt.columns or range(len(full[0]))
    head, *rows = ([_SPREAD.sub("", row[column]) for column in columns] for row in full)
    labels = [_label(head[: excerpt.labels], row) for row in rows]
    panels = {
        head[column]: [
            (label, float(row[column].replace(",", "")))
            for label, row in zip(labels, rows, strict=True)
        ]
        for column in excerpt.charted
    }
    return table(head, rows), chart.draw_bars(name, panels) if panels else ""


def _label(head: list[str], row: list[str]) -> str:
    """Name a row. A cell that is only a number follows its column's heading."""
    cells, numeric = zip(head, row, strict=False), re.compile(r"[\d.]+").fullmatch
    return ", ".join(f"{of}: {cell}" if numeric(cell) else cell for of, cell in cells)


def _narrowed(text: str, headings: str | tuple[str, ...]) -> str:
    """Keep the columns whose headings begin so, if the text is a table."""
    for head, *rows in read_tables(text):
        kept = [column for column, heading in enumerate(head) if heading.startswith(headings)]
        return table([head[n] for n in kept], ([row[n] for n in kept] for row in rows))
    return text


def write(page: Path = SUMMARY_PAGE, charts: Path = CHARTS, readme: Path = README) -> None:
    """Bring the summary page, its charts and the README up to date."""
    tables_page = TABLES_PAGE.read_text()
    for name in _EXCERPTS:
        text, picture = summarise(name, tables_page)
        rewrite(page, name, text)
        if name in _IN_README:
            rewrite(readme, name, _narrowed(text, _IN_README[name]))
        if picture:
            (charts / f"{name}.svg").write_text(picture)


if __name__ == "__main__":
    write()
