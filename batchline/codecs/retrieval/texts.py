"""Turns texts into the items of an embedder or a reranker, and a reranker's results into ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchline.core.data import text_extras as extras
from batchline.core.data.checks import check_rows
from batchline.core.data.generation import takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.reranking import reranks
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BadRequest, InvalidInput, InvalidOutput, TooLarge
from batchline.core.versions import Version


class Option(NamedTuple):
    """A parameter, with the field of the request that asks for it. A value of None asks nothing."""

    field: str
    parameter: str
    value: object

    @classmethod
    def extra(cls, field: str, spec: ParameterSpec, value: object) -> "Option":
        return cls(field, spec.name, value)


class Rank(NamedTuple):
    """A text's position in its request, and its score."""

    position: int
    score: float


def default_truncation(version: Version) -> str | None:
    """Return what the version does with a long text unless it is told, or None if that is fixed."""
    specs = version.signature.parameters
    return next((spec.default for spec in specs if spec.name == "truncation"), None)


def text_items(
    version: Version,
    rows: Sequence[Mapping[str, str]],
    options: Sequence[Option],
    field: str,
    limits: Limits,
) -> Items:
    """Check the rows and return them as items. `field` is the request's list of texts.

    Raise the first error, or BadRequest for an option that the version cannot honour.
    """
    limits.check_items(len(rows))
    signature, parameters = version.reporting_signature, {}
    for option in options:
        if option.value is not None:
            if not takes(signature, option.parameter):
                problem = f"{version} cannot do this, which needs a built-in text translator"
                raise BadRequest(problem, option.field or None)
            parameters[option.parameter] = option.value
    items = check_rows(signature, rows, [parameters] * len(rows))
    _raise_first_error(items, options, field)
    return items


def pair_items(
    version: Version,
    query: str,
    texts: Sequence[str],
    options: Sequence[Option],
    field: str,
    limits: Limits,
) -> Items:
    """Return a reranker's item for the query with each text."""
    if not reranks(version.signature):
        raise BadRequest(f"{version} does not turn a query and a text into a score")
    limits.check_items(len(texts))
    if len(query) * len(texts) > limits.max_body_bytes:
        raise TooLarge(f"a copy for each text is over {limits.max_body_bytes} characters", "query")
    if takes(version.reporting_signature, extras.DETAILS.name):
        options = [*options, Option.extra("", extras.DETAILS, True)]
    rows = [{"query": query, "text": text} for text in texts]
    return text_items(version, rows, options, field, limits)


def text_results(results: Items, options: Sequence[Option], field: str) -> list[Tensors]:
    """Return each item's outputs. If any item failed, raise the first error."""
    _raise_first_error(results, options, field)
    return [row for row in results.rows() if isinstance(row, dict)]


def ranks(rows: Sequence[Tensors], raw: bool = False) -> list[Rank]:
    """Return the texts best first. A logit goes through a sigmoid, unless it is wanted `raw`."""
    name = extras.LOGIT.name if extras.LOGIT.name in rows[0] else "score"
    if any(name not in row or row[name].size != 1 for row in rows):
        raise InvalidOutput("expected one number for each text", "score")
    scores = np.array([row[name].item() for row in rows], np.float64)
    if not np.isfinite(scores).all():
        raise InvalidOutput("expected finite numbers", "score")
    order = np.argsort(-scores, kind="stable").tolist()
    if name == extras.LOGIT.name and not raw:
        scores = np.exp(-np.logaddexp(0, -scores))
    return [Rank(position, float(scores[position])) for position in order]


def _raise_first_error(items: Items, options: Sequence[Option], field: str) -> None:
    """Raise the first item's error, with its place as the request spells it."""
    if not (first := items.first_error()):
        return
    index, error = first
    if not isinstance(error, InvalidInput):
        raise error
    places = {f"parameters.{option.parameter}": option.field for option in options}
    places |= {"query": "query", "text": f"{field}[{index}]"}
    place = places.get(error.path or "text")
    raise InvalidInput(error.message if place else str(error), place or places["text"])
