"""Defines `batchline claim`, which takes over an artifact store."""

import click

from batchline.cli import setup_django


@click.command("claim")
@click.option(
    "--with-unknown-files",
    is_flag=True,
    help="Let `collect` also delete the files that are there already and that no version has.",
)
def command(with_unknown_files: bool) -> None:
    """Make this installation the owner of its artifact store.

    An installation claims a store that has no owner by itself. This takes one over from another,
    which can then neither store nor collect files there. Run it on the server itself.

    \b
    Example:
      batchline claim
    """
    setup_django()
    from registry.artifacts.ownership import claim_store

    claim_store(with_unknown_files)
    click.echo("this installation owns the artifact store", err=True)
