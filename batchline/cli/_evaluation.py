"""Defines the options and the output that the commands for evaluations and data sets share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from batchline.cli import _options, setup_django
from batchline.cli._tables import printable, table

if TYPE_CHECKING:
    from batchline.client.evaluations import EvaluationService

# Enough to sit out the restart of a web process.
_RETRIES = 12
_MOST_CLASSES, _MOST_FAILURES = 20, 5


def _split(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [each for text in given for each in text.split(",") if each]


def options(command: Any) -> Any:
    """Add the options that say how a labelled file is read and judged."""
    formats = ["jsonl", "csv", "excel", "parquet", "npz", "images", "recordings"]
    for option in reversed(
        [
            click.option(
                "--label",
                metavar="COLUMN",
                help="It holds the right answers; `folder` for files in a folder for each class.",
            ),
            click.option(
                "--positive",
                metavar="CLASS",
                help="Of two classes, the one that f1 is about. By default 1, yes or the second.",
            ),
            click.option(
                "--task",
                type=click.Choice(["classification", "regression"]),
                help="Where the outputs do not show it.",
            ),
            click.option("--output", metavar="NAME", help="The output that is the prediction."),
            click.option(
                "--classes",
                multiple=True,
                callback=_split,
                metavar="LABEL",
                help="The labels that stand for the model's classes, in the model's order.",
            ),
            click.option("--parameters", metavar="JSON", help="Parameters for every row."),
            click.option(
                "--columns",
                multiple=True,
                callback=_split,
                metavar="COLUMN",
                help="Those that fill a vector input, in the model's order; '*' for the file's.",
            ),
            _options.reading("file"),
            click.option(
                "--input-format", type=click.Choice(formats), help="By default the suffix says."
            ),
        ]
    ):
        command = option(command)
    return command


def open_evaluations() -> "EvaluationService":
    """Return the evaluations of the server that BATCHLINE_URL names, or else of this home."""
    from batchline.client.connection import Connection
    from batchline.client.evaluations import RemoteEvaluations
    from batchline.client.management import RemoteRegistry

    if connection := Connection.from_environment():
        connection.retries = _RETRIES
        return RemoteEvaluations(RemoteRegistry(connection))
    setup_django()
    from inference.quality.evaluation.local import LocalEvaluations

    return LocalEvaluations()


def print_evaluation(found: Mapping[str, Any]) -> None:
    from inference.quality.evaluation import wording

    def say(*lines: str) -> None:
        click.echo("\n".join(map(printable, lines)))

    ref, metrics = f"{found['model']}@{found['version']}", dict(found["metrics"])
    title = f"{ref} on {found['dataset']} (sha256:{found['digest'][:12]})"
    if found["status"] != "done":
        error = found["error"]
        return say(f"{title}: {found['status']}" + (f": {error['message']}" if error else ""))
    say(f"{title}: {found['evaluated']:,} of {found['rows']:,} rows", "")
    matrix = metrics.pop("confusion_matrix", None)
    rows = [(name, wording.figure(value)) for name, value in metrics.items()]
    rows += [(name, f"undefined: {why}") for name, why in found["undefined"].items()]
    table(["METRIC", "VALUE"], rows, "")
    if matrix and len(matrix) <= _MOST_CLASSES:
        say("")
        names = [printable(name[:24]) for name in found["classes"]]
        cells = [[name, *counts] for name, counts in zip(names, matrix, strict=True)]
        table(["LABEL \\ PREDICTED", *names], cells, "")
    if found["groups"]:
        say("")
        heads = [printable(found["options"]["by"]), "rows", "evaluated", *metrics]
        groups = [
            [wording.group_name(group), group["rows"], group["evaluated"]]
            + [wording.figure(group["metrics"].get(name)) for name in metrics]
            for group in found["groups"]
        ]
        table([head.upper() for head in heads], groups, "")
    say("", wording.method(found), *wording.gaps(found))
    for each in found["failures"][:_MOST_FAILURES]:
        say(f"  row {each['row']}: {each['message']}")
    if matrix and len(matrix) > _MOST_CLASSES:
        say(f"The confusion matrix of {len(matrix)} classes is in the admin, and in --json.")
    kept = f", and {found['model']} keeps the data set {found['dataset']}" if found["kept"] else ""
    return say(f"The version has the metrics as {found['prefix']}/NAME{kept}.")
