"""Defines `batchline evaluation`, which lists, shows and deletes a model's evaluations."""

import json

import click

from batchline.cli import _records
from batchline.cli._evaluation import open_evaluations, print_evaluation


@click.group("evaluation")
def command() -> None:
    """List, show or delete what `batchline evaluate` found.

    \b
    Example:
      batchline evaluation list churn
    """


@command.command("list")
@click.argument("name")
@click.option("--version", type=_records.NUMBER, metavar="N", help="Only those of this version.")
@click.option("--dataset", default="", metavar="NAME", help="Only those on this data set.")
@_records.as_json
def list_(name: str, version: int | None, dataset: str, as_json: bool) -> None:
    """List the evaluations of the model NAME, newest first.

    \b
    Example:
      batchline evaluation list churn --dataset holdout
    """
    from inference.quality.evaluation.wording import figure

    rows = open_evaluations().evaluations(name, version, dataset)
    for row in () if as_json else rows:
        row["metrics"].pop("confusion_matrix", None)
        row |= {"id": row["id"][:8], "metrics": {n: figure(v) for n, v in row["metrics"].items()}}
    fields = "id version dataset status rows failed metrics"
    _records.show(rows, fields, as_json, "No evaluations.")


@command.command()
@click.argument("name")
@click.argument("id")
@_records.as_json
def show(name: str, id: str, as_json: bool) -> None:
    """Print an evaluation of the model NAME.

    \b
    Example:
      batchline evaluation show churn 3f2a9c1b
    """
    found = open_evaluations().evaluation(name, id)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        print_evaluation(found)


@command.command()
@click.argument("name")
@click.argument("id")
def delete(name: str, id: str) -> None:
    """Stop an evaluation of the model NAME, and delete it with the metrics that it stored.

    \b
    Example:
      batchline evaluation delete churn 3f2a9c1b
    """
    open_evaluations().delete_evaluation(name, id)
    click.echo(f"Deleted the evaluation {id}.")
