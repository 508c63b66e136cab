"""Defines `batchline environment`, which builds, lists and collects this machine's environments."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from batchline.cli import _records, setup_django
from batchline.core.names import parse_ref


@click.group("environment")
def command() -> None:
    """Build, list and collect the environments on this machine.

    \b
    Example:
      batchline environment list
    """


@command.command("build")
@click.argument("refs", nargs=-1, metavar="[REF]...")
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="A model's file, folder or archive, as `register` will get it.",
)
@click.option("--config", type=click.File("rb"), metavar="FILE", help="With --file, its config.")
@click.option("--trust-code", is_flag=True, help="With --file, accept code.")
@click.option("--gpu", is_flag=True, help="Build for a worker that has a GPU.")
def build(
    refs: tuple[str, ...],
    files: tuple[Path, ...],
    config: BinaryIO | None,
    trust_code: bool,
    gpu: bool,
) -> None:
    """Build environments ahead of time, even where BATCHLINE_BUILD=0, and print their names.

    It builds those of the versions named, or else of all ready versions. With --file it needs no
    registry, and builds the one that registering that model will ask for.

    \b
    Example:
      batchline environment build --file model.joblib --trust-code
    """
    if (refs and files) or (not files and (config or trust_code)):
        raise click.UsageError("give either REFs, or --file with its --config and --trust-code")
    setup_django()
    from django.conf import settings

    from batchline.core.config.version_config import MAX_CONFIG_BYTES, VersionConfig, read_config
    from workers.lifecycle import building_ahead

    settings.BATCHLINE_BUILD = True
    device, say = "cuda:0" if gpu else "cpu", partial(click.echo, err=True)
    if files:
        given = read_config(config.read(MAX_CONFIG_BYTES + 1)) if config else VersionConfig()
        built = building_ahead.for_files(files, given, trust_code, device, say)
        click.echo(built or "needs no environment")
        return
    for version, built in building_ahead.for_versions([*map(parse_ref, refs)], device, say):
        click.echo(f"{version} {built or 'needs no environment'}")


@command.command("list")
@_records.as_json
def list_environments(as_json: bool) -> None:
    """List the environments, with the versions that have run in each.

    \b
    Example:
      batchline environment list --json
    """
    setup_django()
    from workers.environments.collection import list_built

    _records.show(list_built(), "name python versions kept", as_json, "No environment is built.")


@command.command("collect")
@click.option("--all", "everything", is_flag=True, help="Also those that were built with --file.")
def collect(everything: bool) -> None:
    """Delete the environments that no version has and no process runs in, and print their names.

    Workers do this by themselves, for those that have been unused for an hour.

    \b
    Example:
      batchline environment collect
    """
    setup_django()
    from workers.environments import collection

    for name in collection.collect(idle_seconds=0, spare_ahead=not everything):
        click.echo(name)
