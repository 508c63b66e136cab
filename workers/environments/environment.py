"""Defines a built environment, in which a model's process can start."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    """A built environment. A model's process keeps this object for as long as it runs there."""

    python: Path
