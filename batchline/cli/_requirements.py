"""Defines the commands of `batchline alias` that deal with requirements."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import click

from batchline.cli import _evaluation, _monitoring, _moves, _records
from batchline.cli._records import NUMBER, show
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable, table
from batchline.core.errors import Conflict, Unavailable

_FIELDS = "id alias summary label created_by created_at"


@click.command()
@click.argument("name")
@click.argument("alias")
@click.option(
    "--dataset", required=True, metavar="FILE", help="A labelled file, or a kept data set's name."
)
@click.option(
    "--metric",
    required=True,
    metavar="M",
    help="accuracy, f1, roc_auc or r2; or, where lower is better, log_loss, mae or rmse.",
)
@click.option("--min", type=float, metavar="X", help="The least that the metric may be.")
@click.option("--max", type=float, metavar="X", help="The most, where lower is better.")
@click.option(
    "--max-drop", type=float, metavar="D", help="How much worse than the alias's version it may be."
)
@click.option("--max-failed", type=int, metavar="N", help="Rows that may fail; none by default.")
@_evaluation.options
@click.option("--no-check", is_flag=True, help="Do not try the data on the alias's version first.")
@_moves.reason
def require(
    name: str, alias: str, dataset: str, no_check: bool, reason: str, **options: Any
) -> None:
    """Make every move of ALIAS, and every canary, meet a bound on a metric first.

    The file is kept with the model. A rollback is never held up. Prints the requirement's id.

    \b
    Example:
      batchline alias require iris live --dataset test.csv --label species --metric f1 --min 0.9
    """
    from batchline.client.requirements import kept, take_terms

    terms, registry = take_terms(options), open_registry()
    current = registry.model(name)["aliases"].get(alias)
    with kept(_evaluation.open_evaluations(), name, dataset, options) as stored:
        terms["dataset"] = stored
        try:
            if current and not no_check:
                _try_out(name, alias, current, stored, terms["metric"])
        except Unavailable as error:
            click.echo(f"note: the data set was not tried: {error}", err=True)
        added = registry.add_requirement(name, alias, reason=reason, **terms)
    if not current:
        click.echo(f"note: {name}@{alias} does not exist yet", err=True)
    for each in registry.requirements(name, alias):
        click.echo(f"{name}@{alias} requires {each['summary']} ({each['id']})", err=True)
    click.echo(added["id"])


@click.command()
@click.argument("name")
@click.argument("alias", default="")
@_records.as_json
def requirements(name: str, alias: str, as_json: bool) -> None:
    """List the requirements of ALIAS, or of all aliases of NAME.

    \b
    Example:
      batchline alias requirements iris live
    """
    show(open_registry().requirements(name, alias), _FIELDS, as_json, "No requirements.")


@click.command()
@click.argument("name")
@click.argument("requirement", type=NUMBER)
@_moves.reason
def unrequire(name: str, requirement: int, reason: str) -> None:
    """Remove a REQUIREMENT, by its id. Exits with 3 if that awaits approval.

    \b
    Example:
      batchline alias unrequire iris 3
    """
    move = open_registry().remove_requirement(name, requirement, reason)
    _moves.require_live(move)
    click.echo(f"{name}@{move['alias']}: {move['summary']}", err=True)


@click.command()
@click.argument("name")
@click.argument("alias")
@click.argument("version", type=NUMBER)
@click.option("--dataset", default="", metavar="NAME", help="Compare on this kept data set too.")
@_monitoring.json_option
def check(name: str, alias: str, version: int, dataset: str, as_json: bool) -> None:
    """Compare VERSION with the version of ALIAS, and move nothing.

    Exits with 1 if it misses a requirement.

    \b
    Example:
      batchline alias check iris live 2
    """
    found = _check(name, alias, version, dataset)
    _monitoring.show(found, as_json, _print_check)
    if found["status"] == "failed":
        raise SystemExit(1)


COMMANDS = (require, requirements, unrequire, check)


def _try_out(name: str, alias: str, version: int, dataset: str, metric: str) -> None:
    """Print the alias's own metric. Raise if it has none, which would refuse every move."""
    if warning := open_registry().version(name, version)["warning"]:
        raise Unavailable(warning)
    click.echo(f"evaluating {name}@{version} on {dataset}", err=True)
    found = _check(name, alias, version, dataset)
    (one,) = (each for each in found["datasets"] if each["dataset"] == dataset)
    metrics = {each["name"]: each for each in one["metrics"]}
    cause = one["error"] or one["problem"] or f"its metrics are {', '.join(metrics)}"
    own = metrics.get(metric, {"candidate": None, "problem": cause})
    if own["candidate"] is None:
        raise Conflict(
            f"{name}@{version} has no {metric} on {dataset}: {own['problem']}. "
            "To require it all the same, add --no-check"
        )
    failed = f", and failed {own['failed_rows']:,} of {one['rows']:,} rows" * bool(
        own["failed_rows"]
    )
    click.echo(f"{name}@{version} has {metric} {own['candidate']:.6g}{failed}", err=True)


def _check(name: str, alias: str, version: int, dataset: str) -> Any:
    from batchline.client.requirements import check_alias, wait_for_check

    def local() -> Any:
        from inference.quality.requirements.checks import request_check

        return wait_for_check(partial(request_check, name, alias, "cli"), version, dataset)

    return _monitoring.read(check_alias, local, name, alias, version, dataset)


def _print_check(found: Mapping[str, Any]) -> None:
    old, new = found["baseline"] or "-", found["version"]
    headings = ("DATA SET", "METRIC", f"VERSION {old}", f"VERSION {new}", "DIFFERENCE")
    rows = [
        (
            each["dataset"],
            metric["name"],
            *(_number(metric[side], ".6g") for side in ("baseline", "candidate")),
            _number(metric["difference"], "+.4g"),
            " to ".join(_number(end, "+.4g") for end in metric["interval"] or ()),
            metric["failed_rows"],
        )
        for each in found["datasets"]
        for metric in each["metrics"]
    ]
    table((*headings, "95% INTERVAL", "FAILED ROWS"), rows, "No metrics.")
    for each in found["datasets"]:
        if each["problem"]:
            click.echo(printable(f"{each['dataset']}: {each['error'] or each['problem']}"))
    for each in found["requirements"]:
        click.echo(printable(f"{each['status']}: {each['reason'] or each['summary']}"))


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
