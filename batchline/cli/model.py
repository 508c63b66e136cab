"""Defines `batchline model`, which lists, edits and deletes models."""

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry


@click.group("model")
def command() -> None:
    """List, describe, tag, name or delete models.

    \b
    Example:
      batchline model list
    """


@command.command("list")
@_records.having_tags
@_records.as_json
def list_(tags: tuple[str, ...], as_json: bool) -> None:
    """List the models, with their aliases, tags and other names.

    \b
    Example:
      batchline model list --tag stage=beta
    """
    models = open_registry().models(tags)
    fields = "name aliases tags other_names"
    fields += "".join(f" {f}" for f in ("team", "shared_with") if any(m.get(f) for m in models))
    _records.show(models, fields, as_json, "No models.")


@command.command()
@click.argument("name")
@click.option("--description", metavar="TEXT", help="Replace the description.")
@_records.tag
@_records.untag
@click.option("--add-name", multiple=True, metavar="OTHER", help="Add an other name; repeatable.")
@click.option("--remove-name", multiple=True, metavar="OTHER", help="Remove one; repeatable.")
@click.option("--team", metavar="TEAM", help="Give the model to this team; '' is none.")
@click.option(
    "--share-with", multiple=True, metavar="TEAM", help="Let its pipelines call this; repeatable."
)
@click.option("--unshare", multiple=True, metavar="TEAM", help="End that, at once; repeatable.")
def edit(
    name: str,
    description: str | None,
    tag: tuple[str, ...],
    untag: tuple[str, ...],
    add_name: tuple[str, ...],
    remove_name: tuple[str, ...],
    team: str | None,
    share_with: tuple[str, ...],
    unshare: tuple[str, ...],
) -> None:
    """Change the description, the tags, the other names or the team of the model NAME.

    The routes of OpenAI, Cohere, vLLM and TEI also find a model by its other names.

    \b
    Example:
      batchline model edit iris --tag stage=beta
      batchline model edit iris --team search --share-with shop
      batchline model edit embed --add-name sentence-transformers/all-MiniLM-L6-v2
    """
    changes = _records.given(
        add_other_names=list(add_name) or None, remove_other_names=list(remove_name) or None
    )
    tags = _records.tag_changes(tag, untag)
    registry = open_registry()
    if team is not None:
        changes["team"] = team
    if share_with or unshare:
        now = registry.model(name)
        kept = now["shared_with"] if team in (None, now["team"]) else []
        if unknown := set(unshare) - set(now["shared_with"]):
            raise click.ClickException(f"{name} is not shared with {min(unknown)}")
        changes["shared_with"] = sorted({*kept, *share_with} - set(unshare))
    registry.edit_model(name, description=description, tags=tags, **changes)


@command.command()
@click.argument("name")
@_records.as_json
def names(name: str, as_json: bool) -> None:
    """List who gave the model NAME its other names and who removed them, newest first.

    \b
    Example:
      batchline model names embed
    """
    changes = open_registry().name_changes(name)
    _records.show(changes, "name change changed_by changed_at", as_json, "It has had none.")


@command.command()
@click.argument("name")
@_records.as_json
def teams(name: str, as_json: bool) -> None:
    """List who moved the model NAME to another team, shared it or ended that, newest first.

    \b
    Example:
      batchline model teams embed
    """
    fields = "previous_team team shared_with changed_by changed_at"
    _records.show(open_registry().team_changes(name), fields, as_json, "There were no changes.")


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
