"""Defines `batchline manage`, which runs Django's management commands."""

import click

from batchline.cli import setup_django


@click.command(
    "manage",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Run one of Django's commands, as manage.py does in a checkout.

    \b
    Example:
      batchline manage migrate
      batchline manage changepassword admin
    """
    setup_django()
    from django.core.management import execute_from_command_line

    execute_from_command_line(["batchline manage", *arguments])
