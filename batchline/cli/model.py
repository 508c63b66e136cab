"""Defines `batchline model`, which lists, edits and deletes models."""

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry


@click.group("model")
def command() -> None:
    """List, describe, tag or delete models.

    \b
    Example:
      batchline model list
    """


@command.command("list")
@_records.having_tags
@_records.as_json
def list_(tags: tuple[str, ...], as_json: bool) -> None:
    """List the models, with their aliases and tags.

    \b
    Example:
      batchline model list --tag team=search
    """
    _records.show(open_registry().models(tags), "name aliases tags", as_json, "No models.")


@command.command()
@click.argument("name")
@click.option("--description", metavar="TEXT", help="Replace the description.")
@_records.tag
@_records.untag
def edit(name: str, description: str | None, tag: tuple[str, ...], untag: tuple[str, ...]) -> None:
    """Change the description or the tags of the model NAME.

    \b
    Example:
      batchline model edit iris --tag team=search
    """
    open_registry().edit_model(name, description=description, tags=_records.tag_changes(tag, untag))


@command.command()
@click.argument("name")
@click.confirmation_option(prompt="Delete all its versions, files and aliases?")
def delete(name: str) -> None:
    """Delete the model NAME with its versions, files and aliases. Its history is archived.

    \b
    Example:
      batchline model delete iris --yes
    """
    open_registry().delete_model(name)
    click.echo(f"deleted {name}", err=True)
