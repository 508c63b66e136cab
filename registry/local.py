"""The registry of this home, with the same calls as `batchline.client.management.Remote`."""

import getpass
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchline.core.config import VersionConfig
from batchline.core.names import Ref
from registry import aliases, keys, publish
from registry.changes import announce_change
from registry.describe import Data, describe_key, describe_move, describe_version
from registry.resolve import find_version


class Local:
    """Whoever can open the home may do everything, so nothing here checks a permission."""

    def __init__(self) -> None:
        try:
            self._who = f"cli:{getpass.getuser()}"
        except (KeyError, OSError):  # A container's user may have no name.
            self._who = "cli"

    def add_version(
        self,
        name: str,
        folder: Path,
        config: VersionConfig,
        *,
        origin: str,
        trust_code: bool,
        progress: Callable[[int], object],
    ) -> Data:
        version = publish.create_version(
            name,
            folder,
            config,
            trust_code=trust_code,
            created_by=self._who,
            source=origin,
            progress=progress,
        )
        return describe_version(version)

    def version(self, name: str, number: int) -> Data:
        version = find_version(Ref(name, number))
        if version.status == version.Status.READY:
            # The caller will now use it, perhaps before the worker's own announcement.
            announce_change()
        return describe_version(version)

    def set_alias(self, name: str, alias: str, number: int) -> Data:
        move = aliases.request_move(name, alias, number, self._who)
        return describe_move(aliases.wait_for_move(move))

    def roll_back(self, name: str, alias: str) -> Data:
        move = aliases.request_rollback(name, alias, self._who)
        return describe_move(aliases.wait_for_move(move))

    def create_key(self, name: str, **fields: Any) -> Data:
        key, token = keys.create_key(name, **fields)
        return dict(describe_key(key)) | {"key": token}

    def revoke_key(self, name: str) -> None:
        keys.revoke_key(name)
