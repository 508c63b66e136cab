"""Turns a signature into JSON Schema, for what the native API takes and gives for one item."""

from collections.abc import Sequence

import ml_dtypes

from batchline.core.data.checks import listed
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, FLOATS, INTEGER_RANGES
from batchline.core.data.values import NON_FINITE
from inference.openapi.document import TEXT, Schema, nullable, plain, record

_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_DATETIME = (
    "^(?:NaT|[0-9]{4}-[0-9]{2}-[0-9]{2}"
    r"(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,9})?)?(?:Z|[+-][0-9]{2}:[0-9]{2})?)?)$"
)
_OTHER_ELEMENTS: dict[str, Schema] = {
    "BOOL": {"type": "boolean"},
    "STRING": TEXT,
    # The format `date-time` would refuse a date alone, and a time with no zone.
    "DATETIME": TEXT | {"pattern": _DATETIME, "examples": ["2024-03-01T10:00:00Z"]},
    "BYTES": record({"b64": TEXT | {"contentEncoding": "base64", "pattern": _BASE64}}),
}
_JSON: Schema = {"anyOf": [{"type": "object"}, {"type": "array", "items": {}}, TEXT]}


def inputs_schema(specs: Sequence[TensorSpec]) -> Schema:
    """Return the schema of an item's `inputs`, with their bounds and defaults."""
    required, optional = {}, {}
    for spec in specs:
        if spec.default is None and not spec.optional:
            schema = _tensor(spec, bounded=True)
            required[spec.name] = nullable(schema) if spec.nullable else schema
        elif spec.ignored:
            optional[spec.name] = {"description": "The model does not use it, so any value will do"}
        else:
            fits = spec.default is not None and (not spec.shape or isinstance(spec.default, list))
            default = {"default": spec.default} if fits else {}
            optional[spec.name] = nullable(_tensor(spec, bounded=True)) | default
    return record(required, optional)


def outputs_schema(specs: Sequence[TensorSpec]) -> Schema:
    """Return the schema of a result's `outputs`.

    None is required, since a request may ask for only some.
    """
    return record({}, {spec.name: _tensor(spec, bounded=False) for spec in specs})


def parameters_schema(signature: Signature) -> Schema:
    """Return the schema of a request's or an item's `parameters`."""
    declared = record({}, {spec.name: _parameter(spec) for spec in signature.parameters})
    return declared | {"additionalProperties": signature.any_parameters}


def _tensor(spec: TensorSpec, bounded: bool) -> Schema:
    schema = _OTHER_ELEMENTS.get(spec.datatype) or _number(spec, bounded)
    if spec.json:
        schema = _JSON
    if spec.booleans:
        schema = {"anyOf": [schema, _OTHER_ELEMENTS["BOOL"]]}
    if spec.nullable and spec.shape and spec.datatype in FLOATS:
        schema = nullable(schema)
    for length in reversed(spec.shape):
        fixed = {} if length == -1 else {"minItems": length, "maxItems": length}
        schema = {"type": "array", "items": schema, **fixed}
    # JSON Schema cannot say this.
    even = "; lists side by side have one length" if -1 in spec.shape[1:] else ""
    names = spec.columns or spec.classes
    order = f"; {'columns' if spec.columns else 'classes'}: {listed(names)}" if names else ""
    known = f"; categories: {listed(spec.categories)}" if spec.categories else ""
    zone = f"; with no offset, in the zone {spec.zone}" if spec.zone else ""
    return schema | {"description": plain(f"{spec}{even}{order}{known}{zone}")}


def _number(spec: TensorSpec, bounded: bool) -> Schema:
    low: float
    high: float
    if whole := spec.datatype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[spec.datatype]
    else:
        high = float(ml_dtypes.finfo(DTYPES[spec.datatype]).max)  # type: ignore[no-untyped-call]
        low = -high
    number: Schema = {"type": "integer" if whole else "number"}
    if bounded:
        number["minimum"] = low if spec.min is None else max(low, spec.min)
        number["maximum"] = high if spec.max is None else min(high, spec.max)
    if whole or spec.min is not None or spec.max is not None:
        return number
    return {"anyOf": [number, TEXT | {"enum": list(NON_FINITE)}]}


def _parameter(spec: ParameterSpec) -> Schema:
    schema: Schema = {"type": spec.type}
    if spec.type == "strings":
        schema = {"type": "array", "items": TEXT}
    if spec.type == "json":
        schema = _JSON
    low, high = INTEGER_RANGES["INT64"] if spec.type == "integer" else (None, None)
    limits = {
        "minimum": low if spec.min is None else spec.min,
        "maximum": high if spec.max is None else spec.max,
        "enum": list(spec.choices) or None,
    }
    notes = {"default": spec.default, "description": plain(spec.description) or None}
    return nullable(schema | _given(limits)) | _given(notes)


def _given(fields: Schema) -> Schema:
    return {name: value for name, value in fields.items() if value is not None}
