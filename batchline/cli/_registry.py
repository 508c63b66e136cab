"""Which registry a command acts on."""

from typing import TYPE_CHECKING

from batchline.cli import setup_django

if TYPE_CHECKING:
    from batchline.client.management import Remote
    from registry.local import Local


def open_registry() -> "Local | Remote":
    """The server that BATCHLINE_URL names, or else this home."""
    from batchline.client.connection import Connection
    from batchline.client.management import Remote

    connection = Connection.from_environment()
    if connection:
        return Remote(connection)
    setup_django()
    from registry.local import Local

    return Local()
