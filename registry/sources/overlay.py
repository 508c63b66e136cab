"""Merges a user's config with the settings that another tool's folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchline.core.config.options import to_data
from batchline.core.config.version_config import MAX_CONFIG_BYTES, VersionConfig, parse_config
from batchline.core.errors import InvalidConfig, TooLarge


def carry_over(carried: dict[str, Any], given: VersionConfig, origin: str) -> VersionConfig:
    """Merge the `carried` settings into the user's config, whose own settings win.

    `signature`, `batching` and `runtime_options` are merged key by key.
    """
    own = to_data(given)
    if given.signature.inputs or given.translator:
        carried = {key: value for key, value in carried.items() if key != "examples"}
    merged = carried | own
    for key in ("signature", "batching", "runtime_options"):
        merged[key] = carried.get(key, {}) | own.get(key, {})
    try:
        return parse_config(merged)
    except InvalidConfig as error:
        raise InvalidConfig(f"does not make a valid config: {error}", origin) from error


def read_text(file: Path, name: str) -> str:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise TooLarge(f"larger than {MAX_CONFIG_BYTES} bytes", name)
    data = file.read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise InvalidConfig("not valid text; save it as UTF-8", name) from None


def only_marker(names: Sequence[str], marker: str) -> str | None:
    """Return the folder that holds the file named `marker`, as a prefix of names, or None.

    A marker at the top wins. Otherwise, several markers raise InvalidConfig.
    """
    found = [name.removesuffix(marker) for name in names if f"/{name}".endswith(f"/{marker}")]
    if "" in found:
        return ""
    if len(found) > 1:
        listed = ", ".join(folder.rstrip("/") for folder in found[:30])
        raise InvalidConfig(f"found several models: {listed}; register one of them")
    return found[0] if found else None
