"""Defines `batchline dataset`, which keeps, lists and deletes a model's labelled data sets."""

from pathlib import Path
from typing import Any

import click

from batchline.cli import _evaluation, _records
from batchline.cli._evaluation import open_evaluations


@click.group("dataset")
def command() -> None:
    """Keep, list or delete the labelled data sets that a model is evaluated on.

    \b
    Example:
      batchline dataset list churn
    """


@command.command()
@click.argument("model")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--name", default="", metavar="NAME", help="By default, from the name of FILE.")
@_evaluation.options
def add(model: str, file: Path, name: str, **options: Any) -> None:
    """Keep FILE with MODEL, with the options to read it. Its rows are read at each evaluation.

    \b
    Example:
      batchline dataset add churn test.csv --label churned --name holdout
    """
    name = open_evaluations().keep(model, file, options, name)["name"]
    click.echo(f"{model} keeps the data set {name}. To use it: batchline evaluate {model} {name}")


@command.command("list")
@click.argument("model")
@_records.as_json
def list_(model: str, as_json: bool) -> None:
    """List the data sets that are kept with MODEL.

    \b
    Example:
      batchline dataset list churn --json
    """
    rows = open_evaluations().datasets(model)
    rows = rows if as_json else [row | {"digest": row["digest"][:12]} for row in rows]
    _records.show(rows, "name label file size digest created_by", as_json, "No data sets.")


@command.command()
@click.argument("model")
@click.argument("name")
def delete(model: str, name: str) -> None:
    """Delete the rows of MODEL's data set NAME. Its evaluations and their metrics stay.

    \b
    Example:
      batchline dataset delete churn holdout
    """
    open_evaluations().delete_dataset(model, name)
    click.echo(f"Deleted the data set {name}.")
