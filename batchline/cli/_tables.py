"""Prints tables and users' text safely on a terminal."""

import re
from collections.abc import Sequence

import click


def table(heads: Sequence[str], rows: Sequence[Sequence[object]], empty: str) -> None:
    """Print rows in columns, or `empty` if there are none."""
    cells = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    click.echo("\n".join(lines if rows else [empty]))


def with_flags(message: str) -> str:
    """Name the options that a reader of files asks for as the commands spell them."""
    return re.sub(r"option `(\w+)`", lambda m: f"option --{m[1].replace('_', '-')}", message)


def printable(text: str) -> str:
    """Return the text on one line, with a space for each character that a terminal might obey."""
    return "".join(character if character.isprintable() else " " for character in text)
