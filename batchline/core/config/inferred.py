"""Tells the settings that a user chose from those that were inferred from a version's files.

A setting is a key of the config, or one key of a part that is filled in key by key, such as
`batching.max_items`.
"""

from collections.abc import Mapping
from typing import Any

from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig, parse_config

_FILLED_BY_KEY = ("runtime_options", "signature", "batching", "environment")


def settings_of(config: VersionConfig) -> dict[str, Any]:
    """Return the settings that differ from their defaults, as plain data."""
    found: dict[str, Any] = {}
    for key, value in to_data(config).items():
        if key in _FILLED_BY_KEY:
            found |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            found[key] = value
    return found


def config_of(settings: Mapping[str, Any]) -> VersionConfig:
    data: dict[str, Any] = {}
    for setting, value in settings.items():
        key, dot, name = setting.partition(".")
        data[key] = data.get(key, {}) | {name: value} if dot else value
    return parse_config(data)


def inferred_settings(given: VersionConfig, completed: VersionConfig) -> tuple[str, ...]:
    """Name the settings that `completed` has, and that `given` left out."""
    return tuple(sorted(settings_of(completed).keys() - settings_of(given).keys()))
