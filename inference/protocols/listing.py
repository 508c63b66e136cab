"""Lists the versions that a key may see, and tells whether one can answer now."""

import asyncio
from typing import NamedTuple

from batchline.core.errors import Unavailable
from batchline.core.versions import Version
from inference.serving.auth import current_caller, current_version
from inference.serving.context import serving_context
from registry.models import ModelVersion
from registry.redis_client import all_workers
from registry.versions.other_names import all_other_names
from registry.versions.pools import may_sleep


class Listed(NamedTuple):
    """A version as it appears in a list of models."""

    model: str
    number: int
    status: str
    error: str

    @property
    def ready(self) -> bool:
        return self.status == ModelVersion.Status.READY


async def visible_versions(token: str) -> list[Listed]:
    """Return the versions of every model that the key may use, whatever their status."""
    caller = await current_caller(token)
    return [
        row
        for row in await serving_context().registry_cache.get(_all_versions)
        if caller.may_use(row.model)
    ]


async def ready_models(token: str) -> list[str]:
    """Return the names of the models that the key may use and that have a ready version."""
    return list(dict.fromkeys(row.model for row in await visible_versions(token) if row.ready))


async def other_names_of(models: list[str]) -> dict[str, str]:
    """Return the other names of these models, each with its model's own name."""
    wanted, names = set(models), await serving_context().registry_cache.get(all_other_names)
    return {other: own for other, own in names.items() if own in wanted}


async def answering_version(token: str, ref: str) -> Version:
    """Return the ready version that `ref` names. Raises Unavailable if no worker would run it."""
    version = await current_version(token, ref)
    pool = version.config.pool
    workers = await asyncio.to_thread(all_workers)
    served = any(worker.takes_work and worker.pool == pool for worker in workers)
    if not (served or await asyncio.to_thread(may_sleep, pool)):
        raise Unavailable(f"{version} is not ready: no worker takes work in the pool {pool}")
    return version


def _all_versions() -> list[Listed]:
    rows = ModelVersion.objects.order_by("model__name", "number")
    return [Listed(*row) for row in rows.values_list("model__name", "number", "status", "error")]
