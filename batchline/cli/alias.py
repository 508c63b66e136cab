"""`batchline alias`"""

from typing import Any

import click

from batchline.cli._registry import open_registry


@click.group("alias")
def command() -> None:
    """Move an alias to another version.

    \b
    Example:
      batchline alias set iris live 2
    """


@command.command("set")
@click.argument("name")
@click.argument("alias")
@click.argument("version", type=click.IntRange(1, 999_999_999))
def set_(name: str, alias: str, version: int) -> None:
    """Move ALIAS of the model NAME to VERSION, once a worker has it warm.

    \b
    Example:
      batchline alias set iris live 2
    """
    registry = open_registry()
    if warning := registry.version(name, version)["warning"]:
        click.echo(f"waiting: {warning}", err=True)
    _report(registry.set_alias(name, alias, version))


@command.command()
@click.argument("name")
@click.argument("alias")
def rollback(name: str, alias: str) -> None:
    """Undo the latest move of ALIAS. Run it again to go further back.

    \b
    Example:
      batchline alias rollback iris live
    """
    _report(open_registry().roll_back(name, alias))


def _report(move: dict[str, Any]) -> None:
    click.echo(f"{move['model']}@{move['version']}")
