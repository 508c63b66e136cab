"""Rows to a request and a reply to probabilities, for each server's format."""

import json
from typing import Any

import numpy as np
import orjson

from benchmarks.wires import JSON, Array, Message, Wire

_SPECIES = ["Adelie", "Chinstrap", "Gentoo"]


def _records(rows: Array) -> list[dict[str, Any]]:
    return [dict(zip(rows.dtype.names or (), row, strict=True)) for row in rows.tolist()]


def _columns(rows: Array) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "datatype": "FP64" if rows[name].dtype.kind == "f" else "BYTES",
            "shape": [len(rows)],
            "data": rows[name].tolist(),
        }
        for name in rows.dtype.names or ()
    ]


def _message(**body: object) -> Message:
    return JSON, orjson.dumps(body)


def _outputs(body: bytes) -> dict[str, Array]:
    return {y["name"]: np.array(y["data"]).reshape(y["shape"]) for y in json.loads(body)["outputs"]}


def _agreeing(label: Any, probabilities: Any) -> Array:
    """The probabilities, if each label is the likeliest species, as a forest's is."""
    if list(label) != [_SPECIES[index] for index in np.argmax(probabilities, axis=1)]:
        raise ValueError("a label is not the likeliest")
    return np.array(probabilities)


def _decode_native(body: bytes) -> Array:
    outputs = [result["outputs"] for result in json.loads(body)["results"]]
    return _agreeing([y["label"] for y in outputs], [y["probabilities"] for y in outputs])


NATIVE = Wire(
    lambda rows: _message(items=[{"inputs": row} for row in _records(rows)]), _decode_native
)
V2 = Wire(lambda rows: _message(inputs=_columns(rows)), lambda body: _agreeing(**_outputs(body)))
# The peers would run the pipeline again for the label, so they are asked for probabilities alone.
MLFLOW = Wire(
    lambda rows: _message(dataframe_split={"columns": rows.dtype.names, "data": rows.tolist()}),
    lambda body: np.array(json.loads(body)["predictions"]),
)
MLSERVER = Wire(
    lambda rows: _message(inputs=_columns(rows), parameters={"content_type": "pd"}),
    lambda body: _outputs(body)["predict_proba"],
)
