"""Checks a version's config against the names of its files. It needs no Django."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchline.core.config.requirements import HOW_TO_TRUST, check_trust, configured_requirements
from batchline.core.config.runtime_kinds import choose_runtime, runs_code
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.batchifiers import batchifier_options
from batchline.core.errors import Forbidden
from batchline.translators import check_translator, translator_is_code


def check_version(config: VersionConfig, files: Sequence[str], trust_code: bool) -> VersionConfig:
    """Run every check that opens no file, and return the config with its runtime set."""
    chosen = replace(config, runtime=choose_runtime(config, files))
    check_choices(chosen)
    own_translator = config.translator is not None and translator_is_code(config.translator)
    if (own_translator or runs_code(config, files)) and not trust_code:
        raise Forbidden(f"this version runs code when it is loaded. {HOW_TO_TRUST}")
    check_trust(chosen, trust_code)
    return chosen


def check_choices(config: VersionConfig) -> None:
    """Raise InvalidConfig for a batchifier, translator or environment that cannot be used."""
    configured_requirements(config)
    if config.batchifier:
        batchifier_options(config.batchifier)
    if config.translator:
        check_translator(config.translator)
