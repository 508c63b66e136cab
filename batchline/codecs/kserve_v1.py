"""Reads and writes KServe's v1 protocol, which is TensorFlow Serving's REST API."""

from typing import Any

import msgspec
from msgspec import Raw

from batchline.codecs import loose_json
from batchline.codecs.native.json_body import MAX_PARAMETER_BYTES, read_parameters
from batchline.codecs.oip.common import declared_parameters, refuse_misplaced_parameters
from batchline.codecs.tensors import json_items, json_sizes, json_tensors
from batchline.codecs.tensors.binding import check_first_axis, gather, raise_first_error
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import Tensors, cast
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

DEFAULT_SIGNATURE = "serving_default"


class PredictBody(msgspec.Struct, gc=False):
    """The JSON of a predict request, with its tensors still undecoded."""

    instances: Raw = Raw()
    inputs: Raw = Raw()
    signature_name: str | None = None
    parameters: Raw = Raw()


_REQUEST = msgspec.json.Decoder(PredictBody)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


def check_signature_name(version: Version, name: str | None) -> None:
    """Refuse a request that names a signature other than the one that the version serves."""
    own = version.config.runtime_options.get("signature_key") or DEFAULT_SIGNATURE
    if name and name not in (own, DEFAULT_SIGNATURE):
        raise BadRequest(f"{version} serves {own!r}, not {name[:80]!r}", "signature_name")


def read_request(body: bytes, version: Version, limits: Limits) -> tuple[Items, bool]:
    """Return the items, and whether they came as rows (`instances`) or as columns (`inputs`)."""
    json_sizes.check_strings(body, limits)
    request = loose_json.decode(body, _REQUEST)
    if bool(request.instances) == bool(request.inputs):
        raise BadRequest('expected either "instances" or "inputs"')
    check_signature_name(version, request.signature_name)
    given = read_parameters(request.parameters, limits) if request.parameters else {}
    signature = version.signature
    parameters = declared_parameters(signature, given)
    # The bound keeps a body of countless fields from becoming as many objects.
    beside = len(body) - len(request.instances or request.inputs)
    if (signature.parameters or signature.any_parameters) and beside <= MAX_PARAMETER_BYTES:
        unread = loose_json.decode(body, _FIELDS).keys() - PredictBody.__struct_fields__
        refuse_misplaced_parameters(signature, unread)
    if request.instances:
        items = json_items.from_instances(version, bytes(request.instances), limits, parameters)
    else:
        columns = json_items.by_name(bytes(request.inputs), signature)
        items = json_items.from_columns(version, columns, limits, parameters)
    check_first_axis(version, items.count)
    return items, bool(request.instances)


def write_response(results: Items, version: Version, rows: bool) -> bytes:
    """Encode the reply. The value is bare if the version has one output, and else an object."""
    raise_first_error(results)
    returned = {name for block in results.blocks for name in block.tensors}
    bare = json_items.main_output(version.signature, returned)
    if not rows or (version.whole_tensors and bare):
        outputs = _writable(gather(results, not version.whole_tensors))
        value = outputs[bare] if bare else outputs
        return json_tensors.encode({"predictions" if rows else "outputs": value})
    if version.whole_tensors:
        tensors = gather(results, False)
        lengths = {array.shape[:1] for array in tensors.values()}
        if len(lengths) != 1 or () in lengths:
            raise BadRequest('the outputs have no first axis in common; send "inputs" instead')
        parts = [(list(range(lengths.pop()[0])), tensors)]
    else:
        parts = [(block.indexes, block.tensors) for block in results.blocks]
    predictions: list[Any] = [None] * sum(len(indexes) for indexes, _ in parts)
    for indexes, tensors in parts:
        columns = _writable(tensors).items()
        for position, index in enumerate(indexes):
            row = {name: column[position] for name, column in columns}
            predictions[index] = row[bare] if bare else row
    return json_tensors.encode({"predictions": predictions})


def _writable(tensors: Tensors) -> dict[str, Any]:
    return {
        name: json_tensors.writable(
            cast(array, "BYTES") if array.dtype == object and name.endswith("_bytes") else array
        )
        for name, array in tensors.items()
    }
