"""Defines the options and the output of the commands that list and edit the registry."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from batchline.cli._tables import table

NUMBER = click.IntRange(1, 999_999_999)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
having_tags = click.option(
    "--tag", "tags", multiple=True, metavar="NAME[=VALUE]", help="Only those with it; repeatable."
)
tag = click.option("--tag", multiple=True, metavar="NAME=VALUE", help="Set a tag; repeatable.")
untag = click.option("--untag", multiple=True, metavar="NAME", help="Remove a tag; repeatable.")
metric = click.option(
    "--metric", multiple=True, metavar="NAME=NUMBER", help="Set a metric; repeatable."
)
param = click.option(
    "--param", multiple=True, metavar="NAME=VALUE", help="Set a param, as JSON or text; repeatable."
)
description = click.option("--description", metavar="TEXT", help="Set the description.")


class Time(click.DateTime):
    """Parses an option as a date or a time, in UTC unless it names a zone."""

    def __init__(self) -> None:
        super().__init__(["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"])

    def convert(self, value: Any, param: Any, ctx: click.Context | None) -> datetime:
        moment: datetime = super().convert(value, param, ctx)
        return moment.replace(tzinfo=moment.tzinfo or UTC)


def given(**options: Any) -> dict[str, Any]:
    """Return only the options that were used, since an older server refuses unknown keys."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ""
    }


def tag_changes(tags: Sequence[str], untags: Sequence[str]) -> dict[str, str | None]:
    """Turn `--tag` and `--untag` into new values by name, with None for a tag to remove."""
    pairs = (text.partition("=") for text in tags)
    return dict.fromkeys(untags) | {name: value for name, _, value in pairs}


def metadata(
    description: str | None,
    tags: Mapping[str, str | None],
    metrics: Sequence[str],
    params: Sequence[str],
) -> dict[str, Any]:
    """Parse and check `--metric` and `--param`. Return the fields of metadata that were given."""
    from batchline.core.metadata import parse_metric, parse_param, plain_metadata

    numbers, values = dict(map(parse_metric, metrics)), dict(map(parse_param, params))
    fields = plain_metadata(description, tags, numbers, values)
    return {name: value for name, value in fields.items() if value not in (None, {})}


def show(rows: Sequence[Mapping[str, Any]], fields: str, as_json: bool, empty: str) -> None:
    """Print the rows whole as JSON, or as a table of `fields`, which are separated by spaces."""
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        heads = fields.upper().split()
        table(heads, [[_cell(row.get(field)) for field in fields.split()] for row in rows], empty)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return " ".join(f"{name}={item}" for name, item in value.items())
    if isinstance(value, list):
        return " ".join(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else value
