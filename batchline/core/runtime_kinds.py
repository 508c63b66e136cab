"""What the registry knows of each runtime, without importing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batchline.core.config import VersionConfig
from batchline.core.errors import InvalidConfig
from batchline.core.options import Options, parse_options


@dataclass(frozen=True)
class RuntimeKind:
    """Both functions take the relative paths of a version's files."""

    options: type[Options]
    # The files that each hold a whole model of this kind.
    find_models: Callable[[Sequence[str]], list[str]]
    # Whether loading these files can run code.
    is_code: Callable[[Sequence[str]], bool]


RUNTIME_KINDS: dict[str, RuntimeKind] = {
    "python": RuntimeKind(
        Options, lambda files: [f for f in files if f == "model.py"], lambda _: True
    ),
    "onnx": RuntimeKind(
        Options, lambda files: [f for f in files if f.lower().endswith(".onnx")], lambda _: False
    ),
}


def choose_runtime(config: VersionConfig, files: Sequence[str]) -> str:
    """The runtime that the config names or the files show, with its options checked."""
    if config.runtime is not None and config.runtime not in RUNTIME_KINDS:
        known = ", ".join(RUNTIME_KINDS)
        raise InvalidConfig(f"unknown runtime {config.runtime!r}; expected {known}", "runtime")
    for name in [config.runtime] if config.runtime else RUNTIME_KINDS:
        models = RUNTIME_KINDS[name].find_models(files)
        if len(models) > 1:
            raise InvalidConfig(f"found several models, register one: {', '.join(models)}")
        if models:
            parse_options(config.runtime_options, RUNTIME_KINDS[name].options, "runtime_options")
            return name
    raise InvalidConfig(f"found no model among: {', '.join(files[:20])}")
