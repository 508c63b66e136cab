"""Checks labels and stores them. Nothing here reads the log, so no reply tells what it holds."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from batchline.codecs.native.errors import error_fields
from batchline.core.config.options import Options, parse_options
from batchline.core.errors import BadRequest, Conflict, InvalidInput, TooLarge
from inference.models import FeedbackLabel, LogFile, ModelQuality
from inference.quality.metrics.labels import text_of
from registry.models import RegisteredModel

MAX_LABELS = 3_000_000
MAX_CHARACTERS = 256
# A reply in OpenAI's form has a word before it, such as `chatcmpl-`.
_REQUEST_ID = re.compile(r"(?:[a-z]{1,10}_?)?([0-9a-f]{32})")
_TABLE = FeedbackLabel._meta.db_table
# Django's `bulk_create` cannot make the update conditional.
_UPSERT = f"""
    INSERT INTO {_TABLE} (request_id, item_id, value, "key", revision, model_id, received_at)
    VALUES (%s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (model_id, request_id, item_id, "key") DO UPDATE
    SET value = excluded.value, revision = excluded.revision, received_at = excluded.received_at
    WHERE excluded.revision >= {_TABLE}.revision
"""


class FeedbackItem(Options, frozen=True):
    """An item's true label. One of the ids is enough if it tells the item."""

    label: str | bool | int | float
    request_id: str | None = None
    id: str | int | None = None


class FeedbackFault(TypedDict):
    """Why an item's label was refused."""

    code: str
    path: NotRequired[str]
    message: str


class FeedbackResult(TypedDict):
    """Whether one label was stored. It does not say whether its item is in the log."""

    status: Literal["ok", "error"]
    error: NotRequired[FeedbackFault]


class FeedbackReply(TypedDict):
    """A result for each item, in their order."""

    model: str
    accepted: int
    failed: int
    items: list[FeedbackResult]


class CheckedLabel(NamedTuple):
    """A label that can be stored. An id that was not given is empty."""

    request_id: str
    item_id: str
    value: str


def checked(request_id: str | None, item_id: str | None, value: str) -> CheckedLabel:
    """Return a label as it is stored, or raise InvalidInput."""
    request_id, item_id = (request_id or "").strip(), item_id or ""
    if request_id:
        if not (found := _REQUEST_ID.fullmatch(request_id.lower().replace("-", ""))):
            raise InvalidInput(
                "expected the 32 digits and letters of a reply's X-Request-Id; "
                "an id of your own goes in `id`",
                "request_id",
            )
        request_id = found[1]
    elif not item_id:
        raise InvalidInput("give the id of the request, of the item, or both", "request_id")
    if not value.strip():
        raise InvalidInput("expected a class or a number, got an empty text", "label")
    for name, text in (("id", item_id), ("label", value)):
        if len(text) > MAX_CHARACTERS or "\0" in text:
            raise InvalidInput(f"expected at most {MAX_CHARACTERS} characters, and no NUL", name)
    return CheckedLabel(request_id, item_id, value)


def logs(model: RegisteredModel) -> bool:
    """Return whether any of a model's versions logs its predictions, or still has some."""
    if LogFile.objects.filter(version__model=model).exists():
        return True
    return any(version.config.log for version in model.versions.only("config_json", "model"))


def check_logs(model: RegisteredModel) -> None:
    if not logs(model):
        raise Conflict(
            f"{model} logs no predictions, so no label could be matched; "
            "first set `log` in a version's config"
        )


def take_items(model: RegisteredModel, items: Sequence[Any], key: str = "") -> FeedbackReply:
    """Store the labels of a request's items. A bad item fails alone. `key` is as in `store`."""
    check_logs(model)
    labels, results = [], list[FeedbackResult]()
    for given in items:
        try:
            item = parse_options(given, FeedbackItem)
            item_id = None if item.id is None else str(item.id)
            labels.append(checked(item.request_id, item_id, text_of(item.label)))
            results.append({"status": "ok"})
        except (BadRequest, InvalidInput) as error:
            fault: Any = error_fields(InvalidInput(error.message, error.path))
            results.append({"status": "error", "error": fault})
    if labels:
        store(model, labels, key)
    failed = len(items) - len(labels)
    return {"model": model.name, "accepted": len(labels), "failed": failed, "items": results}


@transaction.atomic
def reserve(model: RegisteredModel, count: int) -> range:
    """Return the next revisions, one for each of so many labels."""
    state = ModelQuality.objects.select_for_update().only("revision")
    last = state.get_or_create(model=model)[0].revision
    state.filter(model=model).update(revision=last + count)
    return range(last + 1, last + count + 1)


@transaction.atomic
def store(
    model: RegisteredModel,
    labels: Sequence[CheckedLabel],
    key: str = "",
    revisions: Sequence[int] = (),
) -> None:
    """Store labels, each in the place of an earlier one for the same ids.

    With a `key`, a label that has no request id names only items that this key sent. A file's
    parts give `revisions` that were reserved together, and so replace no label that came meanwhile.
    """
    now, revisions = timezone.now(), revisions or reserve(model, len(labels))
    state = ModelQuality.objects.select_for_update().only("most_labels")
    before = state.get(model=model)
    shared = (model.pk, connection.ops.adapt_datetimefield_value(now))
    rows = [
        (*label, "" if label.request_id else key, revision, *shared)
        for label, revision in zip(labels, revisions, strict=True)
    ]
    with connection.cursor() as cursor:
        cursor.executemany(_UPSERT, rows)
    most = before.most_labels + len(labels)
    if most > MAX_LABELS and (most := model.labels.count()) > MAX_LABELS:
        raise TooLarge(
            f"{model} would have more than {MAX_LABELS} labels; label a sample of its items, "
            "or lower `log.keep_days`"
        )
    state.filter(model=model).update(revision=F("revision") + 1, revised_at=now, most_labels=most)
