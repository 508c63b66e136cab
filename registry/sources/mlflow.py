"""Reads an MLflow model folder's flavour, signature and input example, without importing MLflow."""

import json
import re
from typing import Any

import msgspec

from batchline.codecs.files.source_files import Files
from batchline.core.config.options import explain
from batchline.core.config.version_config import MAX_CONFIG_BYTES, VersionConfig, read_yaml
from batchline.core.data.datetimes import NAT
from batchline.core.data.tensors import DTYPES, TEXTS
from batchline.core.errors import InvalidConfig
from registry.sources.mlflow_flavours import (
    MARKER,
    choose_flavour,
    gather_transformers,
    not_honoured,
    refuse_unknown,
)
from registry.sources.overlay import carry_over, read_text

__all__ = ["MARKER", "read_folder"]

_DATATYPES = {
    "boolean": "BOOL", "integer": "INT32", "long": "INT64", "float": "FP32", "double": "FP64",
    "string": "STRING", "binary": "BYTES", "datetime": "DATETIME",
    **{f"datetime64[{unit}]": "DATETIME" for unit in ("s", "ms", "us", "ns")},
    "bool": "BOOL", "str": "STRING", "object": "STRING", "bytes": "BYTES",
    **{dtype.name: name for name, dtype in DTYPES.items() if name not in TEXTS},
}  # fmt: skip
_PARAMETER_TYPES = {
    "boolean": "boolean", "integer": "integer", "long": "integer", "float": "number",
    "double": "number", "string": "string", "datetime": "string",
}  # fmt: skip
_MISSING = {"FP32": "NaN", "FP64": "NaN", "DATETIME": NAT}
_HAS_OFFSET = re.compile(r"T.*[Z+-]")
# Runtimes whose artifacts name their own inputs.
_GRAPHS = ("onnx", "pytorch", "tensorflow")
# Flavours whose models need every column, though MLflow calls one with gaps not required.
_TABLES = {"sklearn", "xgboost", "lightgbm", "catboost", "statsmodels"}
# The keys of MLmodel that say where a model came from, or how Databricks deploys it.
_RECORDS = {
    "artifact_path", "auth_policy", "databricks_runtime", "env_vars", "inference",
    "is_signature_from_type_hint", "mlflow_version", "model_id", "model_size_bytes",
    "model_uuid", "prompts", "resources", "run_id", "type_hint_from_example", "utc_time_created",
}  # fmt: skip
_MAX_EXAMPLES = 3
_MAX_EXAMPLE_BYTES = MAX_CONFIG_BYTES // 8


class _MlflowTensorSpec(msgspec.Struct):
    dtype: str
    shape: list[int]


class _Field(msgspec.Struct):
    """A column, a tensor or a parameter of a signature."""

    type: str = ""
    name: str | int | None = None
    required: bool = True
    tensor: _MlflowTensorSpec | None = msgspec.field(default=None, name="tensor-spec")
    items: "_Field | None" = None
    default: Any = None
    # What early releases called a parameter's type.
    dtype: str = ""
    shape: list[int] | None = None


class _MlflowSignature(msgspec.Struct):
    inputs: str | None = None
    outputs: str | None = None
    params: str | None = None


class _InputExampleInfo(msgspec.Struct):
    artifact_path: str = ""


class _MlModel(msgspec.Struct):
    flavors: dict[str, dict[str, Any]]
    signature: _MlflowSignature | None = None
    saved_input_example_info: _InputExampleInfo | None = None
    # Its owner's own notes, and the one place where MLflow keeps a `prompt_template`.
    metadata: dict[str, Any] | None = None


def read_folder(files: Files, given: VersionConfig) -> tuple[Files, VersionConfig]:
    """Return the files and the config of an MLflow model.

    A flavour that has a runtime here runs on it. Any other runs through MLflow, as code.
    """
    settings = read_yaml(read_text(files[MARKER], MARKER), MARKER)
    try:
        model = msgspec.convert(settings, _MlModel)
        signature = model.signature or _MlflowSignature()
        inputs, outputs, parameters = (
            msgspec.json.decode(text or "[]", type=list[_Field])
            for text in (signature.inputs, signature.outputs, signature.params)
        )
    except msgspec.MsgspecError as error:
        message, place = explain(error)
        raise InvalidConfig(f"not an MLflow model: {message}", MARKER + place) from error
    runtime, options = "mlflow", {"file": MARKER}
    gathered: Files = {}
    if given.runtime != "mlflow":
        gathered, options = gather_transformers(model.flavors, files)
        runtime, options = ("", options) if gathered else choose_flavour(model.flavors, files)
    if not gathered and given.runtime not in (None, runtime):
        return files, given
    if runtime != "mlflow":
        refuse_unknown(settings, {*_RECORDS, *_MlModel.__struct_fields__})
        if gathered and (model.metadata or {}).get("prompt_template"):
            raise not_honoured("prompt_template")
        if parameters:
            raise not_honoured("signature.params")
    if gathered:
        return gathered, carry_over({"runtime_options": options}, given, MARKER)
    carried: dict[str, Any] = {"runtime": runtime, "runtime_options": options}
    gaps = not _TABLES.isdisjoint(model.flavors)
    specs = [] if given.signature.inputs else _specs(inputs, "inputs", "x", gaps)
    carried["signature"] = {"inputs": specs, "parameters": [*map(_parameter, parameters)]}
    if runtime == "mlflow" and not given.signature.outputs:
        carried["signature"]["outputs"] = _specs(outputs, "outputs", "prediction")
    if not all(map(_has_rows, inputs)):
        carried["batchifier"] = "none"
    for position, (field, spec) in enumerate(zip(inputs, specs, strict=False)):
        if runtime in _GRAPHS and field.name is None:
            spec["tensor"] = f"#{position}"
    if runtime in _GRAPHS and specs and not inputs[0].tensor:
        carried["signature"] = {}
        carried["translator"] = {
            "name": "table",
            "options": {"columns": [s["name"] for s in specs]},
        }
    example = files.get((model.saved_input_example_info or _InputExampleInfo()).artifact_path)
    if example and example.stat().st_size <= _MAX_EXAMPLE_BYTES and "batchifier" not in carried:
        carried["examples"] = _examples(read_text(example, "the input example"), specs)
    if runtime == "mlflow":
        _refuse_offsets(specs, carried.get("examples", []))
    return files, carry_over(carried, given, MARKER)


def _refuse_offsets(specs: list[dict[str, Any]], examples: list[dict[str, Any]]) -> None:
    """Give datetimes the dtype to which MLflow converts them, unless the example's have a zone."""
    for spec in specs:
        shown = [str(example["inputs"].get(spec["name"])) for example in examples]
        if spec["datatype"] == "DATETIME" and not any(map(_HAS_OFFSET.search, shown)):
            spec["dtype"] = "datetime64[ns]"


def _specs(
    fields: list[_Field], side: str, unnamed: str, gaps: bool = False
) -> list[dict[str, Any]]:
    """Convert one side of an MLflow signature to tensor specs.

    With `gaps`, a column that is not required may be null, but may not be left out.
    """
    specs = []
    for position, field in enumerate(fields):
        usual = f"{unnamed}{position}" if fields[1:] else unnamed
        name = usual if field.name is None else str(field.name)
        inner = field
        shape: list[int] = []
        while inner.type == "array" and inner.items:
            inner, shape = inner.items, [*shape, -1]
        kind = inner.type
        if field.tensor:
            kind, shape = field.tensor.dtype, field.tensor.shape[_has_rows(field) :]
        if kind not in _DATATYPES or inner.type == "object":
            raise InvalidConfig(
                f"cannot honour the type {kind!r} of {name!r}; declare signature.{side} yourself",
                f"{MARKER}.signature.{side}",
            )
        spec: dict[str, Any] = {"name": name, "datatype": _DATATYPES[kind], "shape": shape}
        if gaps and not field.required:
            spec["nullable"] = True
        elif not field.required:
            # A default lets items with and without the value share a batch.
            fill = _MISSING.get(spec["datatype"]) if side == "inputs" and not shape else None
            spec |= {"default": fill} if fill else {"optional": True}
        specs.append(spec)
    return specs


def _has_rows(field: _Field) -> bool:
    return field.tensor is None or field.tensor.shape[:1] in ([-1], [1])


def _parameter(field: _Field) -> dict[str, Any]:
    kind = _PARAMETER_TYPES.get(field.type or field.dtype)
    if field.shape:
        kind = "strings" if kind == "string" else None
    if kind is None:
        raise InvalidConfig(
            f"cannot honour the type of {field.name!r}", f"{MARKER}.signature.params"
        )
    return {"name": field.name, "type": kind, "default": field.default}


def _examples(text: str, specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return an input example's first rows. It may be a table, columns, records or a tensor."""
    try:
        # MLflow writes NaN, which only Python's own reader takes.
        data = json.loads(text, parse_constant=lambda word: None if word == "NaN" else word)
        names = [spec["name"] for spec in specs]
        if isinstance(data, dict) and isinstance(data.get("data"), list) and "data" not in names:
            columns = [str(name) for name in data.get("columns", names)]
            rows = [dict(zip(columns, row, strict=True)) for row in data["data"][:_MAX_EXAMPLES]]
        elif isinstance(data, dict):
            data = data.get("inputs", data) if "inputs" not in names else data
            rows = _rows_of_columns(
                data if isinstance(data, dict) else {(names or ["x"])[0]: data}, specs
            )
        else:
            name = (names or ["x"])[0]
            values = data[:_MAX_EXAMPLES] if isinstance(data, list) else [data]
            rows = [value if isinstance(value, dict) else {name: value} for value in values]
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidConfig(f"cannot be read: {error}", "the input example") from error
    known = {spec["name"]: spec for spec in specs}
    return [{"inputs": {n: _cell(v, known.get(n, {})) for n, v in row.items()}} for row in rows]


def _rows_of_columns(columns: dict[str, Any], specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ranks = {spec["name"]: len(spec["shape"]) for spec in specs}
    if not all(_rank(value) > ranks.get(name, 0) for name, value in columns.items()):
        return [columns]
    rows = zip(*(values[:_MAX_EXAMPLES] for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _rank(value: object) -> int:
    return 1 + _rank(value[0] if value else None) if isinstance(value, list) else 0


def _cell(value: Any, spec: dict[str, Any], inside: bool = False) -> Any:
    """Convert a value of MLflow's JSON to the form in which a caller would send it."""
    if isinstance(value, list):
        return [_cell(element, spec, True) for element in value]
    if isinstance(value, str) and spec.get("datatype") == "BYTES":
        return {"b64": "".join(value.split())}
    may_be_null = not inside and not spec.keys().isdisjoint(("default", "optional", "nullable"))
    missing = _MISSING.get(spec.get("datatype", ""), "NaN")
    return missing if value is None and not may_be_null else value
