"""Builds the template context of a version's admin page."""

import json
from typing import Any

from django.utils.text import Truncator

from batchline.core.config.version_config import Choice
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.versions import why_keys_apart
from registry.admin.optimization_page import optimization_panels
from registry.admin.option_fields import label_of
from registry.admin.pages import url_of
from registry.admin.pipeline_graph import drawing
from registry.models import ModelVersion, RegisteredModel
from registry.queries.describe import (
    describe_lock,
    describe_proof,
    describe_sample,
)
from registry.teams.reach import Reach
from registry.versions.lineage import lineage_of
from registry.versions.pools import why_unserved

_MAX_FILES = 50
_MAX_RELATED = 20


def version_page(version: ModelVersion, reach: Reach) -> dict[str, Any]:
    config, inspection = version.config, version.inspection
    files = version.artifact.files if version.artifact else []
    runtime = Choice(config.runtime, config.runtime_options) if config.runtime else None
    parts = {"Runtime": runtime, "Translator": config.translator, "Batchifier": config.batchifier}
    return {
        "version": version,
        "warning": why_unserved(version.pool) if version.artifact else None,
        "inspection": inspection,
        "lock": describe_lock(version),
        "proof": describe_proof(version),
        "sample": describe_sample(version),
        "lineage": lineage_rows(version, reach),
        **optimization_panels(version),
        "graph": drawing(version, reach),
        "signatures": _signatures(version, inspection.caller_signature, config.signature),
        "parts": [
            (label, part.name, [(key, _short(value)) for key, value in part.options.items()])
            for label, part in parts.items()
            if part
        ],
        "keys_apart": why_keys_apart(config.batching, inspection),
        "batching": [
            (label_of(key), _setting(value)) for key, value in config.batching.whole().items()
        ],
        "examples": [
            [*map(_short, (e.inputs, e.parameters or None, e.outputs or None)), e.tolerance]
            for e in config.examples
        ],
        "files": files[:_MAX_FILES],
        "more_files": max(len(files) - _MAX_FILES, 0),
    }


def lineage_rows(version: ModelVersion, reach: Reach) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return the lineage as rows of a label and (text, URL) pairs. A URL may be empty."""
    lineage = lineage_of(version, reach.may_use)
    related = {
        "Made from": [lineage["parent"]] if lineage["parent"] else [],
        "Made into": lineage["children"][-_MAX_RELATED:],
        "Calls": lineage["steps"],
        "Called by": lineage["used_by"][:_MAX_RELATED],
    }
    names = {ref.partition("@")[0] for refs in related.values() for ref in refs}
    models = RegisteredModel.objects.filter(name__in=names).only("name")
    urls = {model.name: url_of(model) for model in models if reach.may_use(model.name)}
    rows = [
        (label, [(ref, urls.get(ref.partition("@")[0], "")) for ref in refs])
        for label, refs in related.items()
        if refs
    ]
    origin = {"Source": lineage["source"], "Files": (lineage["digest"] or "")[:23]}
    return [(label, [(text, "")]) for label, text in origin.items() if text] + rows


def _signatures(version: ModelVersion, caller: Signature, model: Signature) -> list[dict[str, Any]]:
    if version.status != ModelVersion.Status.READY:
        titled = {"The signature that was declared": model} if model != Signature() else {}
    elif caller == model:
        titled = {"Signature: what callers send, and the model takes": model}
    else:
        titled = {"What callers send and receive": caller, "What the model takes and gives": model}
    return [{"title": title, "rows": _rows(signature)} for title, signature in titled.items()]


def _rows(signature: Signature) -> list[tuple[str, str, str, str, str]]:
    """Return a row of role, name, datatype, shape and rules for each tensor and parameter."""
    rows = [
        (role, spec.name, str(spec.datatype), str(list(spec.shape)), _rules(spec))
        for role, specs in (("input", signature.inputs), ("output", signature.outputs))
        for spec in specs
    ]
    for spec in signature.parameters:
        choices = f"one of {', '.join(spec.choices)}" if spec.choices else ""
        rules = [spec.description, *_bounds(spec.min, spec.max, spec.default), choices]
        rows.append(("parameter", spec.name, spec.type, "", "; ".join(filter(None, rules))))
    if signature.any_parameters:
        rows.append(("parameter", "any other", "", "", "not checked"))
    return rows


def _rules(spec: TensorSpec) -> str:
    rules = _bounds(spec.min, spec.max, spec.default)
    rules += ["optional"] if spec.optional else []
    rules += ["may be null"] if spec.nullable else []
    rules += [f"trained as {spec.dtype}"] if spec.dtype else []
    rules += [f"in the zone {spec.zone}"] if spec.zone else []
    order = "ordered " if spec.ordered else ""
    rules += [f"{order}categories {_short(spec.categories)}"] if spec.categories else []
    rules += [f"columns {_short(spec.columns)}"] if spec.columns else []
    rules += [f"classes {_short(spec.classes)}"] if spec.classes else []
    rules += [f"{spec.tensor} in the model"] if spec.model_name != spec.name else []
    return "; ".join(rules)


def _bounds(low: object, high: object, default: object) -> list[str]:
    named = {"at least": low, "at most": high, "default": default}
    return [f"{words} {_short(value)}" for words, value in named.items() if value is not None]


def _setting(value: float | bool | None) -> str:
    if value is None or isinstance(value, bool):
        return {None: "auto", True: "yes", False: "no"}[value]
    return f"{value:,.15g}"


def _short(value: object) -> str:
    return (
        "" if value is None else Truncator(json.dumps(value, ensure_ascii=False)[:300]).chars(200)
    )
