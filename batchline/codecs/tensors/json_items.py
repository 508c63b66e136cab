"""Reads items from JSON that states no datatypes or shapes, which the signature supplies."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from batchline.codecs import strict_json
from batchline.codecs.oip import common
from batchline.codecs.tensors import json_sizes, json_tensors
from batchline.codecs.tensors.binding import bind_by_first_axis
from batchline.codecs.tensors.budget import NUMBERS_PER_STRING
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import TEXTS, Misfit
from batchline.core.data.transcription import AUDIO, transcribes
from batchline.core.data.values import to_array
from batchline.core.errors import BadRequest, InvalidInput
from batchline.core.versions import Version

_LIST = msgspec.json.Decoder(list[Raw])
_OBJECT = msgspec.json.Decoder(dict[str, Raw])

# The JSON text of each input, by name.
Texts = dict[str, bytes]


def main_input(signature: Signature) -> TensorSpec | None:
    """Return the input that a value without a name stands for, if there is just one."""
    required = [s for s in signature.inputs if s.default is None and not s.optional]
    candidates = required or signature.inputs
    return candidates[0] if len(candidates) == 1 else None


def main_output(signature: Signature, returned: Collection[str]) -> str | None:
    """Return the output that a reply gives without its name: the only one that is always there."""
    always = [spec.name for spec in signature.outputs if not spec.optional]
    return always[0] if len(always) == 1 and list(returned) == always else None


def encoded_files(version: Version) -> Sequence[str]:
    """Return the names of the inputs for images or recordings, whose JSON strings are base64."""
    if transcribes(version.signature):
        return [AUDIO.name]
    translator = version.config.translator
    if translator is None or translator.name == "raw":
        return ()
    return [s.name for s in version.signature.inputs if (s.name, s.datatype) == ("image", "BYTES")]


def by_name(text: bytes, signature: Signature) -> Texts:
    """Return each input's JSON, from an object of inputs or the bare value of the only input."""
    if text.startswith(b"{"):
        named = strict_json.decode(text, _OBJECT)
        if named.keys() != {"b64"}:
            return {name: bytes(raw) for name, raw in signature.respell(named).items()}
    spec = main_input(signature)
    if spec is None:
        names = ", ".join(spec.name for spec in signature.inputs[:20])
        raise BadRequest(f"this version has several inputs, so name them in an object: {names}")
    return {spec.name: text}


def from_instances(version: Version, text: bytes, limits: Limits, parameters: Parameters) -> Items:
    """Read items from a list of rows. If the version takes whole tensors, all rows are one item."""
    signature = version.signature
    if text.startswith(b"[") and b"{" not in text:
        return from_columns(version, by_name(text, signature), limits, parameters)
    rows = [by_name(row, signature) for row in _split(text, "instances", limits)]
    if not version.whole_tensors:
        return from_rows(version, rows, limits, parameters)
    if any(row.keys() != rows[0].keys() for row in rows):
        raise BadRequest("every instance must name the same inputs", "instances")
    columns = {name: b"[%b]" % b",".join([row[name] for row in rows]) for name in rows[0]}
    return from_rows(version, [columns], limits, parameters)


def from_columns(version: Version, columns: Texts, limits: Limits, parameters: Parameters) -> Items:
    """Read items from tensors whose first axis counts them, unless the version takes them whole."""
    if version.whole_tensors:
        return from_rows(version, [columns], limits, parameters)
    arrays = {}
    for spec in version.signature.inputs:
        array = json_tensors.read_numbers(columns.get(spec.name, b""), spec.datatype, limits)
        if array is not None and array.size:
            arrays[spec.name] = array
    if len(arrays) == len(columns):
        limits.check_elements(sum([array.size for array in arrays.values()]))
        return bind_by_first_axis(version, arrays, limits, parameters)
    cells = {name: _split(text, name[:256], limits) for name, text in columns.items()}
    if len(lengths := {len(column) for column in cells.values()}) > 1:
        raise BadRequest(f"the first axis counts items, but has lengths {sorted(lengths)[:20]}")
    rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    return from_rows(version, rows, limits, parameters)


def from_rows(
    version: Version, rows: Sequence[Texts], limits: Limits, parameters: Parameters
) -> Items:
    """Read one item from each row. A row that does not fit the signature gets an error."""
    specs = {spec.name: spec for spec in version.signature.inputs}
    values: list[dict[str, object] | InvalidInput] = []
    counted = json_sizes.Values(limits)
    for row in rows:
        read: dict[str, object] = {}
        try:
            for name, text in row.items():
                spec = specs.get(name)
                read[name] = spec and _read(version, spec, text, limits, counted)
        except (Misfit, BadRequest) as error:
            message = error.message if isinstance(error, BadRequest) else str(error)
            values.append(InvalidInput(message, name))
        else:
            values.append(read)
    items = check_rows(version.signature, values, [parameters] * len(rows))
    limits.check_elements(sum([a.size for block in items.blocks for a in block.tensors.values()]))
    return items


def _split(text: bytes, name: str, limits: Limits) -> list[bytes]:
    if not text.startswith(b"["):
        raise BadRequest("expected a list with an entry for each item", name)
    if text.count(b",") > limits.max_elements // NUMBERS_PER_STRING:
        # Count the entries before making an object of each.
        limits.check_items(json_sizes.depth_and_length(text)[1])
    entries = strict_json.decode(text, _LIST)
    limits.check_items(len(entries))
    return [bytes(entry) for entry in entries]


def _read(
    version: Version, spec: TensorSpec, text: bytes, limits: Limits, counted: json_sizes.Values
) -> object:
    value: Any = json_tensors.read_numbers(text, spec.datatype, limits)
    if value is None:
        counted.claim(text)
        value = json_tensors.read_values(text, limits)
    if not spec.shape and not version.whole_tensors and text.startswith(b"[") and len(value) == 1:
        value = value[0]
    if spec.datatype not in TEXTS or value is None:
        return value
    if isinstance(value, str) and spec.name in encoded_files(version):
        return common.from_base64(to_array(value, "STRING"), spec.name)
    return _as_bytes(value)


def _as_bytes(value: Any) -> Any:
    """Return text as bytes. A string and `{"b64": …}` may each stand for STRING or BYTES."""
    if isinstance(value, list):
        return [_as_bytes(element) for element in value]
    if isinstance(value, str):
        return to_array(value, "STRING").item().encode()
    return to_array(value, "BYTES").item() if isinstance(value, dict) else value
