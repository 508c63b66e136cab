"""Defines the `batchline` console script.

The command NAME is the attribute `command` of this package's module NAME. A module whose name
starts with an underscore is not a command. `--help` imports every command's module, so those import
Django, numpy and the like inside their functions.
"""

import difflib
import os
import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from batchline.core.errors import BatchlineError
from batchline.core.system.disk import DISK_FULL, is_disk_full
from batchline.core.system.startup import BRIEF_SPINNING, importing


class OneLineErrors(click.Command):
    """Prints a BatchlineError, a full disk or a database failure as one line, and exits with 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BatchlineError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error
        except Exception as error:
            if is_disk_full(error):
                raise click.ClickException(DISK_FULL) from error
            # Only a command that has loaded Django can fail in its database.
            db = sys.modules.get("django.db")
            if db is None or not isinstance(error, db.OperationalError | db.ProgrammingError):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise click.ClickException(
                f"cannot use the database {db.connection.settings_dict['NAME']} ({reason}); check "
                "BATCHLINE_DATABASE_URL, and that `batchline manage migrate` has run"
            ) from error


class _Commands(OneLineErrors, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name for name in names if not name.startswith("_"))

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError as error:
            if close := difflib.get_close_matches(args[0], self.list_commands(ctx), 1):
                ctx.fail(f"{error.message} Did you mean {close[0]!r}?")
            raise

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group("batchline", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="batchline")
def main() -> None:
    """A model registry that serves what it registers.

    \b
    Example:
      batchline up --demo
    """
    # Before any command imports numpy. The processes that it starts inherit this.
    for name, value in BRIEF_SPINNING.items():
        os.environ.setdefault(name, value)


def setup_django() -> None:
    """Load the settings and the apps. A second call changes nothing."""
    import django
    from django.apps import apps
    from django.core.exceptions import ImproperlyConfigured

    from batchline.checks import check_namesakes

    if not apps.ready:
        # Said first, since the clash can break the import of the apps.
        for clash in check_namesakes():
            click.echo(f"warning: {clash.msg}; {clash.hint}", err=True)
        # The variable may be left over from the user's own Django project.
        os.environ["DJANGO_SETTINGS_MODULE"] = "batchline.settings"
        try:
            with importing():
                django.setup()
        except ImproperlyConfigured as error:
            if "psycopg" not in str(error):
                raise
            message = 'needs the postgres extra: uv pip install ".[postgres]"'
            raise BatchlineError(message, "BATCHLINE_DATABASE_URL") from error
