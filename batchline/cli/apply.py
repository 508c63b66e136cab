"""Defines `batchline apply`, which makes the installation match a file."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchline.cli import _evaluation, _monitoring, _moves
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable

if TYPE_CHECKING:
    from registry.apply.changes import Plan

_SIGNS = {"add": "+", "change": "~", "remove": "-", "wait": "?"}
_FIELDS = ("action", "subject", "summary", "details", "outcome", "message")


@click.command("apply")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@_moves.dry_run
@click.option("--trust-code", is_flag=True, help="Accept new versions with `trust_code: true`.")
@_moves.allow_breaking
@_moves.reason
@click.option(
    "--prune",
    is_flag=True,
    help="Remove its models' aliases, requirements, tags and other names that FILE does not list.",
)
@click.option(
    "--prune-versions", is_flag=True, help="Delete its models' versions that FILE does not list."
)
@click.option(
    "--prune-models", is_flag=True, help="Delete its teams' models that FILE does not list."
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="S",
    help="Wait at most S seconds for a version. By default, wait as long as a worker runs.",
)
@_monitoring.json_option
def command(file: Path, dry_run: bool, reason: str, as_json: bool, **flags: Any) -> None:
    """Print the plan that makes the installation match FILE, and carry it out.

    FILE lists models, with their versions and aliases. It may be a folder that has a
    batchline.yaml. Exits with 1 if a change failed, or else with 3 if one awaits approval.

    \b
    Example:
      batchline apply batchline.yaml --dry-run
    """
    from registry.apply.changes import ApplyOptions
    from registry.apply.planner import make_plan
    from registry.apply.spec import read_spec

    spec = read_spec(file)
    reason = reason or printable(f"Applied {file.resolve().name}.")
    options = ApplyOptions(reason, report=partial(_say, err=True), **flags)
    with make_plan(open_registry(), _evaluation.open_evaluations(), spec, options) as plan:
        _print_plan(plan, err=as_json)
        for change in () if dry_run else plan.carry_out():
            line = f"{change.outcome:<9}{change.subject}: {change.summary}"
            _say(line + (f": {change.message}" if change.message else ""), err=True)
    if as_json:
        rows = [{name: getattr(change, name) for name in _FIELDS} for change in plan]
        click.echo(json.dumps(rows, indent=2))
    counts = Counter(change.outcome for change in plan)
    if counts:
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        _say(summary + (". This dry run changed nothing." if dry_run else "."), err=True)
    if counts["failed"] or counts["awaiting"]:
        raise SystemExit(1 if counts["failed"] else _moves.AWAITING_APPROVAL)


def _print_plan(plan: "Plan", err: bool) -> None:
    for change in plan:
        _say(f"{_SIGNS[change.action]} {change.subject}: {change.summary}", err)
        for line in change.details:
            _say(f"    {line}", err)
    if not [*plan]:
        _say("Nothing to change: the installation matches the file.", err)
    for note in plan.notes:
        _say(f"note: {note}", err=True)


def _say(line: str, err: bool) -> None:
    click.echo(printable(line), err=err)
