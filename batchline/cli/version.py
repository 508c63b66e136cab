"""Defines `batchline version`, which lists, shows, edits and deletes versions."""

import json
import time
from functools import partial
from typing import BinaryIO

import click

from batchline.cli import _records
from batchline.cli._records import NUMBER
from batchline.cli._registry import open_registry
from batchline.core.errors import InvalidConfig


@click.group("version")
def command() -> None:
    """List, show, edit or delete a model's versions.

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
    """Print a version, with its config, signature, files and lineage.

    \b
    Example:
      batchline version show iris 2
    """
    import yaml

    registry = open_registry()
    data = registry.version(name, version) | {"lineage": registry.lineage(name, version)}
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
    from batchline.client.registering import PendingVersionPoller
    from batchline.core.config.version_config import MAX_CONFIG_BYTES, read_yaml

    changes = read_yaml(config.read(MAX_CONFIG_BYTES + 1), "config") if config else {}
    if not isinstance(changes, dict):
        raise InvalidConfig("expected keys and their values", "config")
    metadata = _records.metadata(description, _records.tag_changes(tag, untag), metric, param)
    if remove_metric:
        metadata["metrics"] = dict.fromkeys(remove_metric) | metadata.get("metrics", {})
    if remove_param:
        metadata["remove_params"] = remove_param
    registry = open_registry()
    number = registry.edit_version(
        name,
        version,
        config=changes,
        new_version=new,
        trust_code=trust_code,
        parent=parent,
        **metadata,
    )["version"]
    poller = PendingVersionPoller(registry, name, number, None, partial(click.echo, err=True))
    while number != version and (pause := poller.poll()):
        time.sleep(pause)
    click.echo(f"{name}@{number}")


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
