"""Defines `batchline export`, which writes models to a folder for `batchline apply`."""

from pathlib import Path

import click

from batchline.cli import _evaluation
from batchline.cli._registry import open_registry
from batchline.cli._tables import printable


@click.command("export")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "-o",
    "--output",
    "folder",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where batchline.yaml and the versions' files go.",
)
@click.option("--all-versions", is_flag=True, help="Also the versions that have no alias.")
@click.option("--with-samples", is_flag=True, help="Also the training rows that versions keep.")
@click.option("--overwrite", is_flag=True, help="Replace files that differ.")
def command(names: tuple[str, ...], folder: Path, **flags: bool) -> None:
    """Write the models NAME, or all, to a folder that `batchline apply` takes.

    A model comes with its aliases and their versions; NAME@ALIAS or NAME@N takes only that one. A
    pipeline comes with what it calls. Prints the path of batchline.yaml.

    \b
    Example:
      batchline export -o release iris
    """
    from tqdm import tqdm

    from registry.apply.export import Exporter

    def note(text: str) -> None:
        click.echo(printable(f"note: {text}"), err=True)

    exporter = Exporter(open_registry(), _evaluation.open_evaluations(), note, **flags)
    with tqdm(desc="exporting", unit="B", unit_scale=True, delay=1, mininterval=1) as bar:
        path = exporter.export(names, folder, bar.update)
    click.echo(path)
