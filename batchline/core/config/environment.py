"""Defines the Python and the packages that a version asks for, and their lock."""

from typing import Annotated

import msgspec
from msgspec import Meta

from batchline.core.config.options import Options

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
MAX_REQUIREMENTS = 1000


class EnvironmentConfig(Options, frozen=True):
    """Says which Python and packages a version needs. A field that is None is the artifact's."""

    python: str | None = None
    requirements: Annotated[tuple[str, ...], Meta(max_length=MAX_REQUIREMENTS)] | None = None


class Lock(msgspec.Struct, frozen=True):
    """A resolved environment: a minor release of Python, and one release of every package."""

    python: str
    # Sorted, each as `name==release` or `name @ URL`.
    packages: tuple[str, ...]
