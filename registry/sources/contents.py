"""Recognises boosters' models by their first bytes, where names do not show it."""

import re

from msgspec.structs import replace

from batchline.codecs.files.source_files import Files
from batchline.core.config.runtime_kinds import choose_model
from batchline.core.config.version_config import VersionConfig

_SUFFIXES = (".json", ".txt", ".model", ".cb")
_STARTS = {
    "xgboost": re.compile(rb'\{\s*"learner"|\{L\0{7}\x07learner'),
    "lightgbm": re.compile(rb"tree\r?\nversion="),
    "catboost": re.compile(rb"CBM1"),
}


def recognise(files: Files, config: VersionConfig) -> VersionConfig:
    """Return the config, with its runtime and file set if the model is recognised by content."""
    recognised = []
    for name, file in files.items():
        if name.lower().endswith(_SUFFIXES):
            with file.open("rb") as stream:
                start = stream.read(64)
            recognised += [(kind, name) for kind, shape in _STARTS.items() if shape.match(start)]
    if recognised and (chosen := choose_model(config, sorted(files), recognised)) in recognised:
        options = config.runtime_options | {"file": chosen[1]}
        return replace(config, runtime=chosen[0], runtime_options=options)
    return config
