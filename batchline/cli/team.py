"""Defines `batchline team`, which manages teams and their members."""

import click

from batchline.cli import _records
from batchline.cli._registry import open_registry


@click.group("team")
def command() -> None:
    """Keep each team's models from the others.

    \b
    Example:
      batchline team create fraud
    """


@command.command()
@click.argument("name")
def create(name: str) -> None:
    """Create the team NAME. A group of that name becomes the team, with its members.

    \b
    Example:
      batchline team create fraud
    """
    registry = open_registry()
    registry.create_team(name)
    click.echo(f"created {name}", err=True)
    if len(registry.teams()) == 1:
        click.echo(
            "From now on, a key needs --all-teams to manage webhooks, to collect unused files or "
            "to see every model's metrics: `batchline key edit NAME --all-teams`.",
            err=True,
        )


@command.command("list")
@_records.as_json
def list_(as_json: bool) -> None:
    """List the teams, with their members.

    \b
    Example:
      batchline team list
    """
    _records.show(open_registry().teams(), "name members", as_json, "No teams.")


@command.command()
@click.argument("name")
@click.option("--add", multiple=True, metavar="USER", help="Add a member; repeatable.")
@click.option("--remove", multiple=True, metavar="USER", help="Remove one; repeatable.")
def edit(name: str, add: tuple[str, ...], remove: tuple[str, ...]) -> None:
    """Change the members of the team NAME, who are users of the admin.

    \b
    Example:
      batchline team edit fraud --add ann --remove bob
    """
    open_registry().edit_team(name, add_members=add, remove_members=remove)


@command.command()
@click.argument("name")
def delete(name: str) -> None:
    """Delete the team NAME, which must have no model and no key in use.

    \b
    Example:
      batchline team delete fraud
    """
    open_registry().delete_team(name)
    click.echo(f"deleted {name}", err=True)
