"""Finds the version whose settings the upload form starts from."""

import re
from collections.abc import Mapping
from typing import Any

from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig, parse_config, read_yaml
from batchline.core.errors import InvalidConfig
from batchline.core.names import LIVE
from registry.models import ModelVersion
from registry.models.fields import storable
from registry.versions.choices import starting_config
from registry.versions.edits import changed_config


def starting_version(name: str, number: str | None = None) -> ModelVersion | None:
    """Return the model's version of that number or, with None, the live or else the newest one."""
    versions = ModelVersion.objects.filter(model__name=storable(name)).order_by("-number")
    if number is None:
        return versions.filter(aliases__name=LIVE).first() or versions.first()
    return versions.filter(number=number).first() if re.fullmatch("[0-9]{1,9}", number) else None


def uploaded_config(shown: VersionConfig, file: bytes, edits: Mapping[str, Any]) -> VersionConfig:
    """Combine what the form was filled with, a config file, and what the user changed in the form.

    Each takes the place of the one before it, key by key.
    """
    written = read_yaml(file, "config")
    try:
        parse_config(written)
    except InvalidConfig as error:
        raise InvalidConfig(str(error), "config") from error
    written = written or {}
    if "runtime" in written:
        written.setdefault("runtime_options", None)
    return changed_config(changed_config(shown, written), edits)


def left_behind(name: str, config: VersionConfig) -> str | None:
    """Say what the model's current version was given that `config` leaves out, if anything."""
    earlier = starting_version(name)
    chosen, given = to_data(starting_config(earlier)) if earlier else {}, to_data(config)
    lost = [key.replace("_", " ") for key in chosen if chosen[key] and not given.get(key)]
    if not lost:
        return None
    return (
        f"{earlier} has settings that this form leaves empty: {', '.join(lost)}. To start from "
        f"them, choose “Upload a new version” on the page of {name}."
    )
