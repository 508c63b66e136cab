"""Adds and removes an alias's requirements. `inference.quality.requirements` judges moves by them.

Adding one takes effect at once, as protecting does. Removing one of a protected alias takes a
second person.
"""

from typing import Any, TypedDict

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from batchline.core.config.options import to_data
from batchline.core.errors import Conflict, NotFound
from batchline.core.names import check_name
from batchline.core.releases.requirements import RequirementTerms, parse_terms
from registry.models import AliasMove, ModelVersion, RegisteredModel, Requirement
from registry.models.fields import storable
from registry.queries.describe import Time, describe_time
from registry.releases import aliases, history
from registry.versions.resolve import find_model

Kind, Status = AliasMove.Kind, AliasMove.Status

MAX_REQUIREMENTS = 20


class RequirementData(TypedDict):
    """A bound on a metric, which a version must meet before an alias's callers get it."""

    id: int
    model: str
    alias: str
    summary: str
    dataset: str
    digest: str
    label: str
    metric: str
    min: float | None
    max: float | None
    max_drop: float | None
    max_failed: int
    created_by: str
    created_at: Time


def add(model: str, alias: str, by: str, reason: str = "", **fields: Any) -> Requirement:
    """Add a requirement with the terms in `fields`, or return the one that has the same."""
    terms = parse_terms(fields)
    aliases.expire_moves()
    with transaction.atomic():
        row = aliases.lock_for_change(model, check_name(alias, "alias"))
        return _add(row, alias, terms, by, reason)


def request_removal(model: str, number: int, by: str, reason: str = "") -> AliasMove:
    """Remove a requirement or, if its alias is protected, ask for that to be approved."""
    aliases.expire_moves()
    with transaction.atomic():
        RegisteredModel.lock(find_model(model).pk)
        requirement = of_model(model).filter(pk=number).first()
        if requirement is None:
            raise NotFound(f"{model} has no requirement {number}")
        aliases.lock_for_change(model, requirement.alias)
        if alias := requirement.protected_alias:
            aliases.check_can_ask(alias, by, kind=Kind.UNREQUIRE, details__id=number)
            return _record(requirement, Kind.UNREQUIRE, Status.AWAITING, by, reason)
        move = _record(requirement, Kind.UNREQUIRE, Status.DONE, by, reason)
        requirement.delete()
        return move


def of_model(model: str, alias: str = "") -> QuerySet[Requirement]:
    """Return the requirements of one alias, or of all of a model's."""
    rows = find_model(model).requirements.select_related("dataset")
    return rows.filter(alias=storable(alias)) if alias else rows


def describe_requirement(row: Requirement) -> RequirementData:
    terms = row.terms
    return {
        "id": row.pk,
        "model": row.model.name,
        "alias": row.alias,
        "summary": terms.in_words(),
        "dataset": terms.dataset,
        "digest": row.dataset.digest,
        "label": row.dataset.label,
        "metric": terms.metric,
        "min": terms.min,
        "max": terms.max,
        "max_drop": terms.max_drop,
        "max_failed": terms.max_failed,
        "created_by": row.created_by,
        "created_at": describe_time(row.created_at),
    }


def baseline_number(model: RegisteredModel, alias: str) -> int | None:
    """Return the version that a move is compared with, or None if the alias has never had one.

    That is the alias's version or, if the alias was removed, the last that it had.
    """
    # The history is in the order of the requests, which may have been approved in another.
    now = model.aliases.filter(name=alias).values_list("version__number", flat=True).first()
    past = history.switches(model).filter(alias=alias).values_list("to_number", flat=True)
    return now or past.last()


def _add(
    row: RegisteredModel, alias: str, terms: RequirementTerms, by: str, reason: str
) -> Requirement:
    dataset = row.datasets.filter(kept=True, name=storable(terms.dataset)).first()
    if dataset is None:
        raise NotFound(f"{row} keeps no data set {terms.dataset[:80]!r}")
    if not dataset.label:
        raise Conflict(f"{dataset} names no column of labels")
    present = list(row.requirements.filter(alias=alias))
    for requirement in present:
        if requirement.terms == terms:
            return requirement
    if len(present) >= MAX_REQUIREMENTS:
        raise Conflict(f"{row}@{alias} has {MAX_REQUIREMENTS} requirements already; remove one")
    text = msgspec.json.encode(terms).decode()
    added = row.requirements.create(alias=alias, dataset=dataset, terms_json=text, created_by=by)
    _record(added, Kind.REQUIRE, Status.DONE, by, reason)
    return added


def _record(requirement: Requirement, kind: str, status: str, by: str, reason: str) -> AliasMove:
    model, alias = requirement.model, requirement.alias
    version = ModelVersion.objects.filter(model=model, aliases__name=alias).first()
    details: dict[str, Any] = {"id": requirement.pk, "terms": to_data(requirement.terms)}
    details["digest"] = requirement.dataset.digest
    return history.add(
        model=model,
        alias=alias,
        kind=kind,
        status=status,
        details=details,
        from_number=version and version.number,
        to_number=version.number if version else 0,
        pool=version.pool if version else "",
        requested_by=by,
        reason=reason,
    )
