"""Gives each version a request that works, for the API docs, Try it and its code snippets.

It is the version's first example, or else is made up from the signature. It never holds a row that
the model was trained on.
"""

import base64
import io
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from batchline.core.config.options import parse_options
from batchline.core.config.version_config import Example
from batchline.core.data.checks import check_rows
from batchline.core.data.dummy_inputs import LONG, SHORT, dummy_item
from batchline.core.data.generation import generates
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, object_array
from batchline.core.data.values import to_plain
from batchline.core.errors import Conflict
from batchline.core.pipelines.derive import request_uses
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from batchline.translators.options import Column, TableOptions
from inference.observability.traffic import MaySee, sees_all
from registry.versions.pipelines import plan_of

# A page cannot show more.
MAX_ELEMENTS = 2**20
_PROMPT = "Once upon a time"
_NEW_TOKENS = 32


def samples_of(version: Version, may_see: MaySee = sees_all) -> tuple[Example, ...]:
    """Return a version's examples, or else one that is made up, unless it would be too large.

    A pipeline's is put together from those of its steps, which are read from the database. It has
    a step's example only if the reader `may_see` that step's model.
    """
    plan = None
    if version.inspection.graph and not version.config.examples:
        with suppress(Conflict):
            plan = plan_of(version)
    made = None if version.config.examples else _made_up(version, plan, may_see)
    return (made,) if made else version.config.examples


def _made_up(version: Version, plan: Plan | None, may_see: MaySee) -> Example | None:
    signature = version.signature
    if generates(signature):
        short = [{"max_new_tokens": _NEW_TOKENS}, {}]
        return _first_valid(signature, *(Example({"prompt": _PROMPT}, {}, each) for each in short))
    inputs = _dummy_inputs(version)
    if inputs is None or plan is None:
        return None if inputs is None else Example(inputs)
    return _first_valid(signature, _of_steps(plan, inputs, may_see), Example(inputs))


def _of_steps(plan: Plan, dummies: dict[str, Any], may_see: MaySee) -> Example:
    """Return a pipeline's item with its steps' samples, and `dummies` where no step takes one."""
    assert plan.version.inspection.graph
    uses = request_uses(plan.version.inspection.graph, plan.versions)

    @cache
    def sample_of(step: str) -> Example | None:
        version = plan.versions[step]
        if version.config.examples and may_see(version.model):
            return version.config.examples[0]
        return _made_up(version, plan.inner.get(step), may_see)

    inputs = {name: value for name, value in dummies.items() if name not in uses}
    parameters: dict[str, Any] = {}
    for name, each in uses.items():
        for step, spec in each:
            if (sample := sample_of(step.name)) and spec.name in sample.inputs:
                inputs.setdefault(name, sample.inputs[spec.name])
                parameters = sample.parameters | parameters
    return Example(inputs, {}, parameters)


def _dummy_inputs(version: Version) -> dict[str, Any] | None:
    """Return the dummy item that registration ran, with an image wherever one may be needed."""
    signature, proven = _with_categories(version), version.inspection.takes_dummy_inputs
    length = SHORT if proven else LONG
    sent = [spec for spec in signature.inputs if spec.required] or signature.inputs
    sizes = (math.prod(length if axis == -1 else axis for axis in spec.shape) for spec in sent)
    if sum(sizes) > MAX_ELEMENTS:
        return None
    # A model that refused other numbers may take flags, and ones suit most others too.
    item = dummy_item(signature, 0, length, binary=not proven) or dummy_item(signature, 0, length)
    if item is None:
        return None
    exact, neat = {}, {}
    for spec in sent:
        array = item.tensors[spec.name][0, ...]
        if spec.datatype == "BYTES" and ("image" in spec.name or not proven):
            exact[spec.name] = object_array([_image()] * array.size, array.shape).tolist()
        else:
            exact[spec.name] = to_plain(array)
        if spec.datatype in FLOATS and not spec.categories:
            neat[spec.name] = to_plain(np.asarray(array.astype(np.float64).round(2)))
    valid = _first_valid(version.signature, Example(exact | neat), Example(exact))
    return valid.inputs if valid else None


def _with_categories(version: Version) -> Signature:
    """Return the signature, with the categories that the `table` translator's options list."""
    signature, translator = version.signature, version.config.translator
    if translator is None or translator.name != "table":
        return signature
    columns = parse_options(translator.options, TableOptions).columns
    known: Mapping[str, tuple[str | int, ...]] = {
        column.name: column.categories for column in columns if isinstance(column, Column)
    }

    def complete(spec: TensorSpec) -> TensorSpec:
        categories = known.get(spec.name)
        return replace(spec, categories=categories, dtype=None) if categories else spec

    return replace(signature, inputs=tuple(map(complete, signature.inputs)))


def _first_valid(signature: Signature, *examples: Example) -> Example | None:
    valid = (e for e in examples if not check_rows(signature, [e.inputs], [e.parameters]).errors)
    return next(valid, None)


@cache
def _image() -> dict[str, str]:
    """Return a grey square, as a PNG file in the native API's JSON."""
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (64, 64), "grey").save(file, "PNG", optimize=True)
    return {"b64": base64.b64encode(file.getvalue()).decode()}
