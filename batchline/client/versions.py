"""Reads, edits and deletes the version that a reference such as `churn@3` names."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchline.client.interfaces import Data, Registry
from batchline.client.registering import PendingVersionPoller
from batchline.core.errors import BadRequest, NotFound
from batchline.core.metadata import plain_metadata
from batchline.core.names import parse_ref

logger = logging.getLogger(__name__)


def number_of(registry: Registry, ref: str) -> tuple[str, int]:
    """Return the model and the number of the version that `ref` names now."""
    name, target = parse_ref(ref)
    number = target if isinstance(target, int) else registry.model(name)["aliases"].get(target)
    if number is None:
        raise NotFound(f"{name} has no alias {target!r}")
    return name, number


def version(registry: Registry, ref: str) -> Data:
    """Return a version with its metrics, params, config, signature, files and lineage."""
    name, number = number_of(registry, ref)
    return registry.version(name, number) | {"lineage": registry.lineage(name, number)}


def edit_version(
    registry: Registry,
    ref: str,
    *,
    metrics: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    remove_params: Sequence[str] = (),
    tags: Mapping[str, Any] | None = None,
    description: str | None = None,
    parent: str | None = None,
    config: Mapping[str, Any] | None = None,
    new_version: bool = False,
    trust_code: bool = False,
    progress: Callable[[str], object] = logger.info,
) -> str:
    """Change a version, and return the `name@N` that has the changes, once that is ready.

    Metrics, params and tags are merged into the version's, and None removes a metric or a tag.
    `config` holds the keys to change. A key that cannot change in place makes a new version.
    """
    metadata = plain_metadata(description, tags, metrics, params)
    metadata["remove_params"] = [remove_params] if isinstance(remove_params, str) else remove_params
    # An older server refuses keys that it does not know.
    given = {key: v for key, v in metadata.items() if v or v == "" or key == "tags"}
    name, number = number_of(registry, ref)
    edited = registry.edit_version(
        name,
        number,
        config=config or {},
        new_version=new_version,
        trust_code=trust_code,
        parent=parent,
        **given,
    )["version"]
    poller = PendingVersionPoller(registry, name, edited, None, progress)
    while edited != number and (pause := poller.poll()):
        time.sleep(pause)
    return f"{name}@{edited}"


def delete_version(registry: Registry, ref: str) -> None:
    """Delete the version `name@N`, and its files unless another version has them."""
    name, number = parse_ref(ref)
    if not isinstance(number, int):
        raise BadRequest(f"expected a version's number, as in {name}@3; got {ref!r}")
    registry.delete_version(name, number)
