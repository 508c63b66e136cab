"""Makes a prediction log without traffic."""

import time

import numpy as np

from batchline.core.config.version_config import parse_config
from batchline.core.data.items import Block, Items
from batchline.core.data.tensors import DTYPES
from batchline.core.request_ids import new_id
from batchline.core.versions import InspectionResult
from inference.quality.log.entry import LogEntry
from inference.quality.log.writer import write
from registry.models import ModelVersion, RegisteredModel


def bare_version(name, signature, **log):
    """Add a ready version that has no files, and logs. `signature` is as in a config."""
    model = RegisteredModel.objects.get_or_create(name=name)[0]
    version = ModelVersion(model=model, number=model.versions.count() + 1, status="ready")
    version.config = parse_config({"signature": signature, "log": log})
    version.inspection = InspectionResult(version.config.signature)
    version.save()
    return version


def log_items(version, inputs, outputs, *, request_ids=None, at=None, errors=None, **fields):
    """Write columns of items as one file, and return their requests' ids.

    Each item is a request of its own, unless `request_ids` are given: those share the items
    equally. `at` is a datetime, `errors` maps indexes to errors, and `fields` are `LogEntry`'s.
    """
    signature, errors = version.inspection.caller_signature, errors or {}
    count = len(next(iter((inputs | outputs).values())))

    def block(columns, specs, indexes):
        types = {spec.name: DTYPES[spec.datatype] for spec in specs}
        return Block(indexes, {n: np.asarray(c, types[n])[indexes] for n, c in columns.items()})

    good = [index for index in range(count) if index not in errors]
    request_ids = request_ids or [new_id() for _ in range(count)]
    entry = LogEntry(
        request_ids,
        count,
        [block(inputs, signature.inputs, list(range(count)))],
        Items(count, [block(outputs, signature.all_outputs, good)], errors),
        at.timestamp() if at else time.time(),
        **fields,
    )
    write(version, [entry])
    return request_ids
