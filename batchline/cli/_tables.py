"""Lists as the commands print them."""

from collections.abc import Sequence

import click


def table(heads: Sequence[str], rows: Sequence[Sequence[object]], empty: str) -> None:
    """In columns; `empty` is printed if there are no rows."""
    cells = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    click.echo("\n".join(lines if rows else [empty]))


def printable(text: str) -> str:
    """On one line, and without anything that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
