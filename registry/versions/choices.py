"""Records what a version's user chose, so that the next version can start from it."""

from typing import Any

import msgspec
from msgspec.structs import replace

from batchline.core.config.inferred import config_of, settings_of
from batchline.core.config.version_config import RAW, VersionConfig
from registry.models import ModelVersion

# Of a ready version with no record: these are seldom read from files.
_USUALLY_CHOSEN = ("translator", "batching.", "pool", "examples", "varying_outputs")


class Choices(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a user gave for a version, which outlasts its inspection and its files."""

    # As `settings_of` returns them.
    settings: dict[str, Any] = {}
    # The `hf:` name or the URL that it was fetched from.
    source: str = ""
    # Whether an example came with it.
    had_example: bool = False
    # The uid of the version whose files it shares, if it was made by an edit.
    edited_from: str = ""

    def as_json(self) -> str:
        return msgspec.json.encode(self).decode()


def choices_of(version: ModelVersion) -> Choices:
    if version.chosen_json:
        return msgspec.json.decode(version.chosen_json, type=Choices)
    config = version.config
    if version.status != ModelVersion.Status.READY:
        return Choices(settings_of(replace(config, runtime=None)))
    settings = settings_of(replace(config, translator=None) if config.translator == RAW else config)
    return Choices({name: settings[name] for name in settings if name.startswith(_USUALLY_CHOSEN)})


def after_edit(version: ModelVersion, edited: VersionConfig) -> Choices:
    """Return a version's choices, with the settings in which `edited` differs from its config."""
    choices, old, new = choices_of(version), settings_of(version.config), settings_of(edited)
    kept = {name: value for name, value in choices.settings.items() if name in new}
    changed = {name: value for name, value in new.items() if value != old.get(name)}
    return replace(choices, settings=kept | changed)


def starting_config(version: ModelVersion) -> VersionConfig:
    """Return the config from which other files start, as the next version after this one.

    Other weights give other outputs, so the examples keep theirs only after a failure.
    """
    config = config_of(choices_of(version).settings)
    if config.runtime_options and not config.runtime:
        config = replace(config, runtime=version.config.runtime)
    if version.status == ModelVersion.Status.FAILED:
        return config
    return replace(config, examples=tuple(replace(one, outputs={}) for one in config.examples))


def holder_of_files(failed: ModelVersion) -> ModelVersion | None:
    """Return the version from which a failed one was made by an edit, if it still has the files."""
    holders = ModelVersion.objects.filter(uid=choices_of(failed).edited_from)
    return holders.exclude(artifact=None).first()
