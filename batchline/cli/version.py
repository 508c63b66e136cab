"""Defines `batchline version`, which lists, shows, edits, downloads and deletes versions."""

import json
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from batchline.cli import _records
from batchline.cli._records import NUMBER
from batchline.cli._registry import open_registry
from batchline.core.errors import InvalidConfig


@click.group("version")
def command() -> None:
    """List, show, edit, download or delete a model's versions.

    \b
    Example:
      batchline version list iris
    """


@command.command("list")
@click.argument("name")
@_records.having_tags
@_records.as_json
def list_(name: str, tags: tuple[str, ...], as_json: bool) -> None:
    """List the versions of the model NAME, newest first.

    \b
    Example:
      batchline version list iris --json
    """
    fields = "version status aliases pool created_by created_at metrics tags"
    _records.show(open_registry().versions(name, tags), fields, as_json, "No versions.")


@command.command()
@click.argument("name")
@click.argument("version", type=NUMBER)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of YAML.")
def show(name: str, version: int, as_json: bool) -> None:
    """Print a version, with its metrics, params, config, signature, files and lineage.

    \b
    Example:
      batchline version show iris 2
    """
    import yaml

    from batchline.client import versions

    data = versions.version(open_registry(), f"{name}@{version}")
    text = json.dumps(data, indent=2)
    click.echo(text if as_json else yaml.safe_dump(json.loads(text), sort_keys=False).rstrip())


@command.command()
@click.argument("name")
@click.argument("version", type=NUMBER)
@click.option(
    "--config",
    type=click.File("rb"),
    metavar="FILE",
    help="The keys to change, in YAML or JSON; - is stdin.",
)
@click.option("--new", is_flag=True, help="Make a new version, even where an edit would do.")
@click.option("--trust-code", is_flag=True, help="Accept a new version that runs code.")
@_records.tag
@_records.untag
@_records.metric
@click.option("--remove-metric", multiple=True, metavar="NAME", help="Repeatable.")
@_records.param
@click.option("--remove-param", multiple=True, metavar="NAME", help="Repeatable.")
@_records.description
@click.option("--parent", metavar="REF", help="The version that it was made from; '' for none.")
def edit(
    name: str,
    version: int,
    config: BinaryIO | None,
    new: bool,
    trust_code: bool,
    tag: tuple[str, ...],
    untag: tuple[str, ...],
    metric: tuple[str, ...],
    remove_metric: tuple[str, ...],
    param: tuple[str, ...],
    remove_param: tuple[str, ...],
    description: str | None,
    parent: str | None,
) -> None:
    """Change a version, and print the NAME@N that has the changes.

    Batching, pool, examples, varying outputs, metrics, params, tags, description and parent change
    in place. Any other key makes a new version on the same files, and the command waits until that
    is ready.

    \b
    Example:
      echo 'batching: {max_items: 16}' | batchline version edit iris 2 --config -
    """
    from batchline.client.versions import edit_version
    from batchline.core.config.version_config import MAX_CONFIG_BYTES, read_yaml

    changes = read_yaml(config.read(MAX_CONFIG_BYTES + 1), "config") if config else {}
    if not isinstance(changes, dict):
        raise InvalidConfig("expected keys and their values", "config")
    metadata = _records.metadata(description, _records.tag_changes(tag, untag), metric, param)
    if remove_metric:
        metadata["metrics"] = dict.fromkeys(remove_metric) | metadata.get("metrics", {})
    edited = edit_version(
        open_registry(),
        f"{name}@{version}",
        config=changes,
        new_version=new,
        trust_code=trust_code,
        parent=parent,
        remove_params=remove_param,
        progress=partial(click.echo, err=True),
        **metadata,
    )
    click.echo(edited)


@command.command()
@click.argument("name")
@click.argument("version")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where the files go. By default NAME-N.",
)
@click.option("--overwrite", is_flag=True, help="Replace files that are there and differ.")
def download(name: str, version: str, out: Path | None, overwrite: bool) -> None:
    """Download the files of VERSION, a number or an alias, and print their folder.

    No file appears until all have arrived and match their registered digests.

    \b
    Example:
      batchline version download iris 2 --out iris
    """
    from tqdm import tqdm

    from batchline.client import downloading

    with tqdm(desc="downloading", unit="B", unit_scale=True, delay=1, mininterval=1) as bar:
        folder = downloading.download(
            open_registry(), f"{name}@{version}", out, overwrite=overwrite, progress=bar.update
        )
    click.echo(folder)


@command.command()
@click.argument("name")
@click.argument("version", type=NUMBER)
def delete(name: str, version: int) -> None:
    """Delete a version that nothing uses, and its files unless another has them.

    \b
    Example:
      batchline version delete iris 1
    """
    open_registry().delete_version(name, version)
    click.echo(f"deleted {name}@{version}", err=True)
