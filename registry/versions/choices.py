"""Records what a version's user chose, so that the next version can start from it."""

from typing import Any

import msgspec
from msgspec.structs import replace

from batchline.core.config.inferred import config_of, settings_of
from batchline.core.config.version_config import RAW, VersionConfig
from batchline.core.metadata import Registration
from registry.models import ModelVersion
from registry.models.fields import storable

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
    # The settings that came with its files, such as those of a config.pbtxt.
    inferred: dict[str, Any] = {}
    # The digest of its training sample as it was sent, before the inspection trimmed it.
    sample: str = ""

    def as_json(self) -> str:
        return msgspec.json.encode(self).decode()


def new_choices(config: VersionConfig, source: str, registration: Registration) -> Choices:
    """Return the choices of a version that is being registered from `source`."""
    settings, sample = settings_of(config), registration.sample
    inferred = {name: settings.pop(name) for name in [*settings] if name in registration.inferred}
    return Choices(
        settings,
        storable(source) if source.startswith("hf:") or "://" in source else "",
        had_example=sample is not None,
        inferred=inferred,
        sample=sample.digest if sample else "",
    )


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
    # A default that is written out is no change.
    old |= {f"batching.{name}": value for name, value in version.config.batching.whole().items()}
    kept = {name: value for name, value in choices.settings.items() if name in new}
    changed = {name: value for name, value in new.items() if value != old.get(name)}
    inferred = {name: value for name, value in choices.inferred.items() if name in new}
    return replace(choices, settings=kept | changed, inferred=inferred)


def given_settings(version: ModelVersion) -> dict[str, Any]:
    """Return the settings that a version was registered or edited with, before its inspection.

    That is all of its config if there is no record, or if an optimization made it.
    """
    if not version.chosen_json or version.made_by.exists():
        return settings_of(version.config)
    choices = choices_of(version)
    return choices.inferred | choices.settings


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
