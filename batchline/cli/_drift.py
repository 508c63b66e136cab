"""Chooses where `batchline drift` and `batchline reference` act."""

from typing import TYPE_CHECKING

from batchline.cli import setup_django

if TYPE_CHECKING:
    from batchline.client.drift import DriftService


def open_drift() -> "DriftService":
    """Return the service of the server that BATCHLINE_URL names, or else that of this home."""
    from batchline.client.connection import Connection
    from batchline.client.drift import RemoteDrift
    from batchline.client.management import RemoteRegistry

    if connection := Connection.from_environment():
        return RemoteDrift(RemoteRegistry(connection))
    setup_django()
    from inference.quality.drift.local import LocalDrift

    return LocalDrift()
