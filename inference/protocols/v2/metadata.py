"""Describes the server and its models as the Open Inference Protocol and Triton do.

The functions return plain data, whose keys suit both the JSON replies and the gRPC messages.
"""

from importlib.metadata import version as installed_version
from typing import Any

from batchline.codecs.oip.common import wire_datatype
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import TEXTS
from batchline.core.versions import Version
from inference.observability import stats
from inference.protocols.listing import visible_versions
from inference.serving.auth import current_version

Fields = dict[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
]
_STATES = {"ready": "READY", "pending": "LOADING"}


def server() -> Fields:
    """Return the server's name, release and supported extensions."""
    name = "batchline"
    return {"name": name, "version": installed_version(name), "extensions": _EXTENSIONS}


def wire_shape(version: Version, spec: TensorSpec) -> list[int]:
    """Return a tensor's shape as callers send it.

    It begins with the axis that counts items, unless the version takes whole tensors.
    """
    return list(spec.shape) if version.whole_tensors else [-1, *spec.shape]


async def model(token: str, ref: str) -> Fields:
    """Return a version's inputs and outputs, and its model's ready versions."""
    version = await current_version(token, ref)
    rows = await visible_versions(token)

    def tensor(spec: TensorSpec) -> Fields:
        shape = wire_shape(version, spec)
        return {"name": spec.name, "datatype": wire_datatype(spec.datatype), "shape": shape}

    return {
        "name": version.model,
        "versions": [str(r.number) for r in rows if r.ready and r.model == version.model],
        "platform": version.config.runtime or "",
        "inputs": [tensor(spec) for spec in version.signature.inputs],
        "outputs": [tensor(spec) for spec in version.signature.outputs],
    }


async def config(token: str, ref: str) -> Fields:
    """Return a version's config in the shape of Triton's model configuration."""
    version = await current_version(token, ref)
    batching = version.config.batching
    # Triton has no empty `dims`, and perf_analyzer cannot send them. Without a max_batch_size,
    # the axis that counts items is part of every shape, so that a scalar has one too.
    scalars = [spec for spec in version.signature.inputs if not (spec.shape or _optional(spec))]
    implicit_axis = not (version.whole_tensors or scalars)

    def tensor(spec: TensorSpec) -> Fields:
        datatype = "STRING" if spec.datatype in TEXTS else spec.datatype
        dims = list(spec.shape) if implicit_axis else wire_shape(version, spec)
        return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": dims}

    fields: Fields = {
        "name": version.model,
        "platform": version.config.runtime or "",
        "backend": version.config.runtime or "",
        "max_batch_size": batching.max_items if implicit_axis else 0,
        "input": [
            tensor(spec) | {"optional": _optional(spec)} for spec in version.signature.inputs
        ],
        "output": [tensor(spec) for spec in version.signature.outputs],
        "model_transaction_policy": {"decoupled": False},
    }
    if version.max_items > 1:
        delay = round(batching.max_delay_ms * 1000)
        fields["dynamic_batching"] = {"max_queue_delay_microseconds": delay}
    return fields


async def statistics(token: str, ref: str) -> Fields:
    """Return Triton's statistics for the versions that `ref` names.

    A bare name stands for every ready version of that model, and an empty one for those of all
    models.
    """
    if "@" in ref:
        version = await current_version(token, ref)
        chosen = [(version.model, version.number)]
    else:
        if ref:
            await current_version(token, ref)
        rows = await visible_versions(token)
        chosen = [(row.model, row.number) for row in rows if row.ready and ref in ("", row.model)]
    return {"model_stats": [await _statistics(name, number) for name, number in chosen]}


async def index(token: str, ready_only: bool) -> list[Fields]:
    """Return Triton's repository index: the versions that the key may see, with their states."""
    return [
        {
            "name": row.model,
            "version": str(row.number),
            "state": _STATES.get(row.status, "UNAVAILABLE"),
            "reason": row.error,
        }
        for row in await visible_versions(token)
        if row.ready or not ready_only
    ]


def _optional(spec: TensorSpec) -> bool:
    return spec.optional or spec.default is not None


async def _statistics(name: str, number: int) -> Fields:
    totals = await stats.totals(name, number)

    def duration(count: int = 0, seconds: float = 0) -> Fields:
        return {"count": count, "ns": round(seconds * 1e9)}

    return {
        "name": name,
        "version": str(number),
        "inference_count": totals.succeeded_items,
        "execution_count": totals.batches,
        "inference_stats": {
            "success": duration(
                totals.succeeded_items, totals.queue_seconds + totals.compute_seconds
            ),
            "fail": duration(totals.failed_items),
            "queue": duration(totals.started_items, totals.queue_seconds),
            "compute_input": duration(totals.batches),
            "compute_infer": duration(totals.batches, totals.compute_seconds),
            "compute_output": duration(totals.batches),
            "cache_hit": duration(),
            "cache_miss": duration(),
        },
    }
