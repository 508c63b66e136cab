"""Rewrite docs/reference/cli.md from the commands' own help: python scripts/cli_reference.py"""

from collections.abc import Iterator
from pathlib import Path

import click

from batchline.cli import main

PAGE = Path(__file__).parent.parent / "docs/reference/cli.md"
_INTRODUCTION = """\
# Commands

<!-- Written by scripts/cli_reference.py. Change a command's help, then run that. -->

Commands print data on stdout and messages on stderr. They exit with 1 on a failure, and with 2 on
wrong usage. They act on the home that `BATCHLINE_HOME` names, by default `~/.batchline`, and take
the settings of the `up` that runs from it. With `BATCHLINE_URL` and `BATCHLINE_API_KEY`, those that
manage or call models act on that server instead.
"""


def contexts(context: click.Context | None = None) -> Iterator[click.Context]:
    """One for each command, a group before its members."""
    context = context or click.Context(
        main, None, "batchline", terminal_width=96, **main.context_settings
    )
    # click keeps the option that it made for the first context that it saw, such as a test's.
    context.command._help_option = None
    yield context
    if isinstance(context.command, click.Group):
        for name in context.command.list_commands(context):
            command = context.command.get_command(context, name)
            if command and not command.hidden:
                yield from contexts(click.Context(command, context, name))


def render() -> str:
    sections = [f"## {c.command_path}\n\n```text\n{c.get_help()}\n```\n" for c in contexts()]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
