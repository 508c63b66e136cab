"""Changes a version's description, tags, metrics and params."""

from collections.abc import Mapping
from typing import Any

from django.db import transaction

from batchline.core.errors import NotFound
from batchline.core.metadata import VersionMetadata, check_count, check_params_size, plain_metadata
from registry.models import ModelVersion, RegisteredModel
from registry.models.fields import storable

FIELDS = ("description", "tags", "metrics", "params")


def check_metadata(changes: VersionMetadata) -> VersionMetadata:
    """Return the changes as they will be stored, or raise BadRequest."""
    plain = plain_metadata(changes.description, changes.tags, changes.metrics, changes.params)
    return VersionMetadata(**plain, remove_params=changes.remove_params)


def metadata_of(version: ModelVersion) -> dict[str, Any]:
    return {field: getattr(version, field) for field in FIELDS}


def changes_to(version: ModelVersion, wanted: Mapping[str, Any]) -> VersionMetadata:
    """Return the changes that replace some of a version's FIELDS whole."""
    gone = {
        kind: dict.fromkeys(getattr(version, kind).keys() - wanted[kind].keys())
        for kind in wanted.keys() & {"tags", "metrics", "params"}
    }
    return VersionMetadata(
        description=wanted.get("description"),
        tags=gone.get("tags", {}) | wanted.get("tags", {}),
        metrics=gone.get("metrics", {}) | wanted.get("metrics", {}),
        params=wanted.get("params", {}),
        remove_params=tuple(gone.get("params", ())),
    )


@transaction.atomic
def set_metadata(version: ModelVersion, changes: VersionMetadata) -> None:
    """Merge the changes into what the version has now. Its status does not matter."""
    changes = check_metadata(changes)
    RegisteredModel.lock(version.model_id)
    rows = ModelVersion.objects.filter(pk=version.pk)
    stored = rows.values(*FIELDS).first()
    if stored is None:
        raise NotFound(f"{version} was deleted")
    if changes.description is not None:
        stored["description"] = storable(changes.description)
    for name in changes.remove_params:
        stored["params"].pop(name, None)
    for kind in ("tags", "metrics", "params"):
        merged = sorted((stored[kind] | getattr(changes, kind)).items())
        stored[kind] = {name: v for name, v in merged if v is not None or kind == "params"}
        check_count(stored[kind], kind)
    check_params_size(stored["params"])
    rows.update(**stored)
    vars(version).update(stored)
