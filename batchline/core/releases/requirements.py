"""Defines what an alias can require of a version: a bound on a metric, on a kept data set."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from batchline.core.config.options import Options, parse_options
from batchline.core.errors import BadRequest, InvalidConfig

REQUIREMENT_FORMAT = 1

Metric = Literal["accuracy", "f1", "roc_auc", "log_loss", "mae", "rmse", "r2"]
LOWER_IS_BETTER = frozenset({"log_loss", "mae", "rmse"})
_FRACTIONS = ("accuracy", "f1", "roc_auc")
# NaN and the infinities fall outside.
Bound = Annotated[float, Meta(ge=-1e300, le=1e300)]


class RequirementTerms(Options, frozen=True):
    """Names a kept data set and a metric, and bounds the metric."""

    dataset: str
    metric: Metric
    min: Bound | None = None
    max: Bound | None = None
    # How much worse than the alias's version, in the metric's own unit. For an error, a rise.
    max_drop: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    # Rows that a version may leave without an answer.
    max_failed: Annotated[int, Meta(ge=0, le=999_999_999)] = 0

    def in_words(self) -> str:
        phrases = {
            "at least {:.10g}": self.min,
            "at most {:.10g}": self.max,
            "at most {:.10g} worse than before": self.max_drop,
            "at most {:,} rows failed": self.max_failed or None,
        }
        bounds = [phrase.format(bound) for phrase, bound in phrases.items() if bound is not None]
        return f"{self.metric} on {self.dataset} {' and '.join(bounds)}"


def parse_terms(fields: Mapping[str, Any]) -> RequirementTerms:
    """Return the terms in `fields`, or raise BadRequest unless the bounds suit the metric."""
    try:
        given = {name: value for name, value in fields.items() if value is not None}
        terms = parse_options(given, RequirementTerms)
    except InvalidConfig as error:
        raise BadRequest(error.message, error.path) from None
    metric, lower = terms.metric, terms.metric in LOWER_IS_BETTER
    right, wrong = ("max", "min") if lower else ("min", "max")
    choice = f"give --{right}, or --max-drop for how much worse it may get"
    if wrong in given:
        raise BadRequest(f"a {'lower' if lower else 'higher'} {metric} is better; {choice}", wrong)
    if not given.keys() & {right, "max_drop"}:
        raise BadRequest(f"{metric} has no bound; {choice}")
    bound = given.get(right, 0)
    if metric in _FRACTIONS and not 0 <= bound <= 1:
        raise BadRequest(f"{metric} is a fraction; write 90% as 0.9", right)
    if metric in _FRACTIONS and given.get("max_drop", 0) >= 1:
        raise BadRequest(f"{metric} is a fraction; write one point as 0.01", "max_drop")
    if bound < 0 if lower else bound > 1:
        raise BadRequest(f"{metric} is never {'below 0' if lower else 'above 1'}", right)
    return terms
