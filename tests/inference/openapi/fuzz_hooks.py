"""Adds hooks and checks to schemathesis.

FUZZ_VALUES holds two sets of real names: one to keep, and one that may be deleted.
"""

import json
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import schemathesis
from jsonschema import Draft202012Validator

from batchline.core.data.tensors import DTYPES, FLOATS

KEPT, SPARE = json.loads(os.environ["FUZZ_VALUES"])
FLOAT_INPUTS = {datatype.lower(): DTYPES[datatype] for datatype in FLOATS} | {"row": np.float32}


@schemathesis.hook
def before_call(context, case, **_):
    """Put real names in three paths of four, since generated names end in 404."""
    values = SPARE if case.method.upper() == "DELETE" else KEPT
    given = case.path_parameters or {}
    chosen = zlib.crc32(repr((given, case.query, case.body)).encode()) % 4
    for before, name in re.findall(r"([\w-]+/)?\{(\w+)\}", case.operation.path):
        # The run's own key and model must outlive it.
        precious = str(given.get(name)).startswith(("tests", KEPT["model"]))
        if name in given and (chosen or precious):
            given[name] = values.get(f"{before}{{{name}}}") or values[name]


@schemathesis.hook
def after_call(context, case, response):
    with Path("statuses.txt").open("a") as file:
        print(response.status_code, case.operation.label, file=file)


@schemathesis.check
def no_500(context, response, case):
    """Fail on a 500. A pending version may give 503, and a very short deadline 504."""
    assert response.status_code != 500, response.text


def rounded(value, dtype=None):
    """Return the body with each float input as the server holds it, before bounds apply."""
    if isinstance(value, dict):
        return {name: rounded(inner, FLOAT_INPUTS.get(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [rounded(inner, dtype) for inner in value]
    if dtype and type(value) in (int, float):
        with np.errstate(over="ignore"), suppress(OverflowError):
            return float(np.float64(value).astype(dtype))
    return value


@schemathesis.check
def items_fit_as_the_schema_says(context, response, case):
    if not case.path.endswith("/validate") or response.status_code in (401, 405):
        return
    # Some cases label a JSON body as something else.
    sent_as = response.request.headers.get("Content-Type")
    if isinstance(case.body, dict) and case.media_type == sent_as == "application/json":
        schema = case.operation.schema.raw_schema | {"$ref": "#/components/schemas/Request"}
        valid = Draft202012Validator(schema).is_valid(rounded(case.body))
        accepted = response.status_code == 200 and not response.json()["errors"]
        assert accepted == valid or "is also the id of" in response.text, (
            f"the schema says {valid}, and the server {response.text[:500]}"
        )
