"""Defines `batchline collect`, which deletes unused artifacts."""

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry


@click.command("collect")
@click.option("--dry-run", is_flag=True, help="List them, and delete nothing.")
@click.option(
    "--older-than",
    "hours",
    type=click.IntRange(min=1),
    metavar="HOURS",
    help="Spare what was written since, as by an upload in progress. By default 24.",
)
@_records.as_json
def command(dry_run: bool, hours: int | None, as_json: bool) -> None:
    """Delete the stored files that no version has, and list them.

    \b
    Example:
      batchline collect --dry-run
    """
    found = open_registry().collect(**_records.given(dry_run=dry_run, older_than_hours=hours))
    _records.show(found["artifacts"], "folder size", as_json, "Nothing is unused.")
    click.echo(f"{'would free' if dry_run else 'freed'} {found['size']:,} bytes", err=True)
