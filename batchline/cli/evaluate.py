"""Defines `batchline evaluate`, which runs labelled rows on a version and stores the metrics."""

import json
from typing import Any

import click

from batchline.cli import _evaluation, _records
from batchline.cli._progress import JobProgress
from batchline.cli._tables import printable, with_flags
from batchline.core.errors import BatchlineError


@click.command("evaluate")
@click.argument("ref")
@click.argument("file")
@_evaluation.options
@click.option("--by", metavar="COLUMN", help="Also give the metrics for each of its values.")
@click.option("--save-as", metavar="NAME", help="Keep FILE with the model, as this data set.")
@_records.as_json
def command(ref: str, file: str, as_json: bool, **options: Any) -> None:
    """Run the labelled rows of FILE on REF as a job, and store the metrics on the version.

    FILE is anything that `batchline predict` reads from this machine, or the name of a data set
    that is kept with the model. The server deletes its copy afterwards, unless it is saved. For
    several columns or classes, repeat the option or use commas. Ctrl-C stops the evaluation.

    \b
    Example:
      batchline evaluate churn test.csv --label churned --save-as holdout
      batchline evaluate churn@2 holdout --by region --json
    """
    from batchline.client.evaluations import run
    from inference.quality.evaluation.wording import gaps

    try:
        with JobProgress() as progress:
            found = run(
                _evaluation.open_evaluations(),
                ref,
                file,
                options,
                lambda found: progress.show(found | {"errors": found["failed"]}),
            )
    except BatchlineError as error:
        raise BatchlineError(printable(with_flags(str(error)))) from None
    except OSError as error:
        raise BatchlineError(error.strerror or str(error), error.filename) from error
    if not as_json:
        return _evaluation.print_evaluation(found)
    for line in gaps(found):
        click.echo(printable(line), err=True)
    return click.echo(json.dumps(found, indent=2))
