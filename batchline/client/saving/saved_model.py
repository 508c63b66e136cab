"""Defines what saving a model gives, and the errors that every library's saver shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from batchline.core.config.environment import EnvironmentConfig
from batchline.core.config.requirements import (
    configured_requirements,
    framework_of,
)
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig


@dataclass(frozen=True)
class SavedModel:
    """A model whose files are written, with the config that serves them.

    Both functions take some of an example's rows, in the caller's own type.
    """

    config: VersionConfig
    # The library's own answer, under the runtime's names. It may leave outputs out.
    answer: Callable[[Any], Tensors]
    # The inputs that a caller sends for the rows. None for a model of tables, whose inputs are the
    # example's columns.
    inputs: Callable[[Any], Tensors] | None = None
    # The columns that a model of tables records, in its order and the example's spelling.
    columns: tuple[str, ...] = ()
    # Those of them that no step of a pipeline reads.
    unread: frozenset[str] = frozenset()

    def configured(self, given: VersionConfig) -> VersionConfig:
        """Lay a user's config over the model's. Options and requirements are merged by name."""
        own = self.config
        if given.runtime not in (None, own.runtime):
            raise InvalidConfig(f"this model is saved for {own.runtime}; leave it out", "runtime")
        recorded, asked = (c.environment or EnvironmentConfig() for c in (own, given))
        named = {framework_of(each.name) for each in configured_requirements(given)}
        kept = [
            text
            for text in recorded.requirements or ()
            if framework_of(canonicalize_name(Requirement(text).name)) not in named
        ]
        # An empty list asks for none of the recorded releases, as it ignores an artifact's list.
        requirements = () if asked.requirements == () else (*kept, *(asked.requirements or ()))
        return replace(
            given,
            runtime=own.runtime,
            runtime_options=own.runtime_options | given.runtime_options,
            signature=replace(
                given.signature, inputs=given.signature.inputs or own.signature.inputs
            ),
            environment=EnvironmentConfig(asked.python or recorded.python, requirements),
        )


def not_fitted(model: Any) -> InvalidConfig:
    return InvalidConfig(f"the {type(model).__name__} is not fitted; call its fit first")


def not_a_model(given: Any, expected: str) -> InvalidConfig:
    return InvalidConfig(f"cannot register a {type(given).__name__}; give {expected}")


def cause_of(error: Exception) -> str:
    """Return the first line of a library's error, for a message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
