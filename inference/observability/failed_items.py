"""Lists the items that failed recently, and looks up one request by its id."""

import re
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Annotated, Literal, TypedDict

from django.contrib.auth.models import User
from msgspec import Meta

from batchline.core.errors import NotFound
from batchline.store.telemetry.failure_log import Failure, failing, read_failures, read_stored
from inference.observability.traffic import MaySee, sees_all, time_text
from inference.quality.log.entry import WITHHELD
from inference.quality.log.lookup import LoggedItem, find
from registry.models import ApiKey, ModelVersion
from registry.queries.describe import Time
from registry.redis_client import from_each, shared_redis

MAX_FAILURES = 500
# How much of an id the admin's lists show.
SHORT_ID = 8
Limit = Annotated[int, Meta(ge=1, le=MAX_FAILURES)]
_REQUEST_ID = re.compile(r"[0-9A-Za-z]{1,64}")
_OF_REQUEST = itemgetter("request_id", "model", "version", "key")


class ItemFault(TypedDict):
    """The items of one request that ended with the same error code.

    `message` is that of the first item, and `indexes` lists only the first items.
    """

    code: str
    message: str
    path: str | None
    items: int
    indexes: list[int]


class FailedItems(ItemFault):
    """An entry of the failure log: a request's failed items, with the time, version and key."""

    time: Time
    request_id: str
    model: str
    version: int
    key: str


class RequestRecord(TypedDict):
    """The state of one request and the errors of its items.

    `items` and `pending` are known only while the request is stored. `logged` has its items in the
    prediction log, for a caller who may read that, and `more_logged` says that some are left out.
    For an item's own id, it has those of every request, and the rest describes the latest.
    """

    id: str
    model: str
    version: int
    key: str
    status: Literal["pending", "done"]
    stored: bool
    items: int | None
    pending: int
    failed_at: Time | None
    errors: list[ItemFault]
    logged: list[LoggedItem]
    more_logged: bool


def recent_failures(
    may_see: MaySee = sees_all, model: str = "", code: str = "", limit: Limit = 100
) -> list[FailedItems]:
    """Return entries of the failure log, newest first. An empty `model` or `code` matches all."""

    def wanted(its_model: str, its_code: str) -> bool:
        return may_see(its_model) and model in ("", its_model) and code in ("", its_code)

    failures = read_failures(shared_redis(), wanted, limit)
    names = _key_names({failure.key for failure in failures})
    private = _with_private_inputs(failures)
    return [
        {
            "time": time_text(failure.at_ms / 1000),
            "request_id": failure.request,
            "model": failure.model,
            "version": failure.number,
            "key": names[failure.key],
            **_fault(failure, private),
        }
        for failure in failures
    ]


def failing_codes(may_see: MaySee = sees_all, model: str = "") -> list[str]:
    """Return the error codes in the failure log, for one model or for all."""
    pairs = failing(shared_redis())
    return sorted({code for name, code in pairs if model in ("", name) and may_see(name)})


def look_up(request_id: str, may_see: MaySee = sees_all, in_log: bool = False) -> RequestRecord:
    """Return what is known of a request, or raise NotFound.

    A stored request is known until it expires. Any other is known only while its failures are in
    the failure log, where the first `SHORT_ID` characters of its id are enough to find it. With
    `in_log`, the prediction log is searched too.
    """
    logged: list[Failure] = []
    stored = None
    if _REQUEST_ID.fullmatch(request_id):
        logged = read_failures(shared_redis(), lambda *_: True, MAX_FAILURES, request_id)
        ids = {failure.request for failure in logged if may_see(failure.model)}
        if len(request_id) >= SHORT_ID and ids and request_id not in ids:
            if len(ids) > 1:
                raise NotFound(f"the ids of {len(ids)} requests begin like this; give more of it")
            (request_id,) = ids
        logged = [failure for failure in logged if failure.request == request_id]
        stored = next(filter(None, from_each(partial(read_stored, request=request_id))), None)
    items, more = find(request_id, may_see) if in_log else ([], False)
    known = stored or next(iter(logged), None)
    if known and may_see(known.model):
        model, number, key = known.model, known.number, known.key
    elif items:
        stored, logged = None, []
        request_id, model, number, key = _OF_REQUEST(items[0])
    else:
        raise NotFound(
            "nothing is known of this request: a stored one is kept until its results expire, "
            "and one whose caller waited only if an item failed lately"
            + (", or its version has a prediction log" if in_log else "")
        )
    names = _key_names({key, *(item["key"] for item in items)})
    for item in items:
        item["key"] = names[item["key"]]
    failures = stored.failures if stored else logged
    private = _with_private_inputs(failures)
    return {
        "id": request_id,
        "model": model,
        "version": number,
        "key": names[key],
        "status": "pending" if stored and stored.pending else "done",
        "stored": stored is not None,
        "items": stored.items if stored else None,
        "pending": stored.pending if stored else 0,
        "failed_at": time_text(logged[0].at_ms / 1000) if logged else None,
        "errors": [_fault(failure, private) for failure in failures],
        "logged": items,
        "more_logged": more,
    }


def _with_private_inputs(failures: Sequence[Failure]) -> set[tuple[str, int]]:
    """Return the names and numbers of the failures' versions that keep inputs out of their logs."""
    versions = ModelVersion.objects.select_related("model").filter(
        model__name__in={failure.model for failure in failures},
        number__in={failure.number for failure in failures},
        config_json__contains='"exclude":["',
    )
    return {(v.model.name, v.number) for v in versions if (log := v.config.log) and log.exclude}


def _fault(failure: Failure, private: set[tuple[str, int]]) -> ItemFault:
    return {
        "code": failure.code,
        "message": WITHHELD if (failure.model, failure.number) in private else failure.message,
        "path": failure.path or None,
        "items": failure.items,
        "indexes": failure.indexes,
    }


def _key_names(ids: set[str]) -> dict[str, str]:
    """Map key ids to key names, and the ids that stand for an admin user or a job to those."""
    keys = ApiKey.objects.filter(prefix__in=ids).values_list("prefix", "name")
    pks = {int(match[1]): id for id in ids if (match := re.fullmatch(r"user(\d{1,18})", id))}
    users = dict(User.objects.filter(pk__in=pks).values_list("pk", "username"))
    tried = {id: f"{users.get(pk, 'a deleted user')} (Try it)" for pk, id in pks.items()}
    jobs = {id: f"job {id[4:12]}" for id in ids if id.startswith("job-")}
    return {id: id for id in ids} | jobs | tried | dict(keys)
