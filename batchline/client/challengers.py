"""Starts and changes an alias's canary or shadow."""

from contextlib import suppress
from typing import Any

from batchline.client.interfaces import Data, Registry
from batchline.core.errors import NotFound


def set_challenger(
    registry: Registry, /, name: str, alias: str, kind: str, version: int, **options: Any
) -> Data:
    """Make a version the "canary" or the "shadow" of an alias, and return the move.

    `options` are `reason`, `allow_breaking` and the fields of the kind's policy. For a challenger
    that runs already, those that are left out or None keep their values.
    """
    fields = {"version": version}
    with suppress(NotFound):
        running = registry.challenger(name, alias, kind)
        # Raising the share must not quietly drop the limits.
        if running["version"] == version:
            fields |= running["terms"]
    fields |= {option: value for option, value in options.items() if value is not None}
    if fields.get("max_p95_ms") == 0:
        del fields["max_p95_ms"]
    return registry.set_challenger(name, alias, kind, **fields)
