"""Defines a built environment, in which a model's process can start."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    """A built environment. A model's process keeps this object for as long as it runs there."""

    python: Path
    # While this lives, the environment is in use, and no process of this machine collects it.
    hold: object = field(default=None, compare=False, repr=False)
