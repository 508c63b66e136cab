"""Defines `batchline import`, which brings models over from another registry."""

import json
from collections import Counter
from typing import Any, BinaryIO

import click

from batchline.cli import _monitoring, _moves
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable


@click.group("import")
def command() -> None:
    """Bring models over from another registry.

    \b
    Example:
      batchline import mlflow http://127.0.0.1:5000
    """


@command.command()
@click.argument("url")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--rename", multiple=True, metavar="NAME=NEW", help="Its name in batchline; repeatable."
)
@click.option(
    "--config",
    type=click.File("rb"),
    metavar="FILE",
    help="For each version that this run registers, in YAML or JSON; - is stdin.",
)
@click.option("--trust-code", is_flag=True, help="Accept pickles and other files that run code.")
@_moves.allow_breaking
@click.option("--overwrite", is_flag=True, help="Take MLflow's value over one changed here.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="S",
    help="Wait at most S seconds for a version. By default, wait as long as a worker runs.",
)
@_monitoring.json_option
def mlflow(
    url: str,
    names: tuple[str, ...],
    rename: tuple[str, ...],
    config: BinaryIO | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Import the registered models NAME, or all, from the MLflow tracking server at URL.

    Run it again to catch up, or to go on after an interruption. Credentials come from MLflow's own
    variables, such as MLFLOW_TRACKING_TOKEN. Exits with 1 if a model or a version failed.

    \b
    Example:
      batchline import mlflow http://127.0.0.1:5000 churn --trust-code
    """
    from batchline.client.mlflow_import.importer import import_mlflow
    from batchline.core.config.options import to_data
    from batchline.core.config.version_config import MAX_CONFIG_BYTES, read_config

    def say(event: dict[str, Any]) -> None:
        line = printable("{outcome:<9}{subject}: {message}".format_map(event))
        click.echo(line, err=as_json or event["outcome"] == "failed")

    if not all("=" in pair for pair in rename):
        raise click.BadParameter("expected NAME=NEW", param_hint="--rename")
    events = import_mlflow(
        open_registry(),
        url,
        names,
        rename={old: new for old, _, new in (pair.rpartition("=") for pair in rename)},
        config=to_data(read_config(config.read(MAX_CONFIG_BYTES + 1))) if config else None,
        progress=say,
        **options,
    )
    if as_json:
        click.echo(json.dumps(events, indent=2))
    counts = Counter(event["outcome"] for event in events if event["outcome"] != "note")
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    click.echo(summary or "Nothing to import: batchline is up to date.", err=True)
    if counts["failed"]:
        raise SystemExit(1)
