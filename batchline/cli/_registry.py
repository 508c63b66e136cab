"""Chooses the registry that a command acts on."""

from typing import TYPE_CHECKING

from batchline.cli import setup_django

if TYPE_CHECKING:
    from batchline.client.interfaces import Registry


def open_registry() -> "Registry":
    """Return the registry of the server that BATCHLINE_URL names, or else that of this home."""
    from batchline.client.connection import Connection
    from batchline.client.management import RemoteRegistry

    connection = Connection.from_environment()
    if connection:
        return RemoteRegistry(connection)
    setup_django()
    from registry.local import LocalRegistry

    return LocalRegistry()
