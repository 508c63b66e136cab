"""Reads files of labels and computes metrics in child processes, for a web process.

Either can take many seconds and hundreds of megabytes, which must not slow live requests.
"""

import logging
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import msgspec
from django.utils import timezone

from batchline.core.errors import BatchlineError, Unavailable, error_from_code
from inference.jobs import files
from inference.models import ModelQuality
from inference.quality.feedback import labels, refresh
from inference.quality.feedback.label_files import FeedbackFileReply
from registry.models import RegisteredModel
from registry.models.fields import storable

logger = logging.getLogger(__name__)

_FOLDER = "labels-"
_MAX_CHILDREN = 2
_MAX_SECONDS = 600
_WAIT_SECONDS = 20
# After a computation, a model rests this many times as long as that took.
_REST = 8
# If only its log has changed, it rests longer as its labels age, up to this.
_LONGEST_REST = timedelta(minutes=15)
_LOOK_AGAIN = timedelta(seconds=3)

_children = threading.BoundedSemaphore(_MAX_CHILDREN)


def take_upload(
    model: RegisteredModel, name: str, file: IO[bytes], fields: Mapping[str, Any], key: str = ""
) -> FeedbackFileReply:
    """Do as `label_files.take_file` does."""
    labels.check_logs(model)
    with tempfile.TemporaryDirectory(dir=files.scratch(), prefix=_FOLDER) as folder:
        with Path(folder, "upload").open("wb") as copy:
            shutil.copyfileobj(file, copy)
        order = {"path": copy.name, "name": storable(name), "fields": fields, "key": key}
        reply: FeedbackFileReply = _run(model, order)
    return reply


def bring_up_to_date(model: RegisteredModel) -> None:
    """Do as `refresh.bring_up_to_date` does."""
    if (state := refresh.state_of(model)) and refresh.may_change(state):
        _run(model, {})


def tend() -> bool:
    """Compute the metrics of one model, if they are outdated and it has rested."""
    now = timezone.now()
    due = ModelQuality.objects.filter(due_at__lte=now).defer("matched", "report_json")
    if not (state := due.order_by("due_at").first()):
        return False
    row = ModelQuality.objects.filter(pk=state.pk)
    rested = now - min((now - state.revised_at) / 2, _LONGEST_REST)
    is_revised = state.revision != state.computed_revision
    may_run = is_revised or not state.computed_at or state.computed_at < rested
    if not (may_run and refresh.is_outdated(state)):
        row.filter(due_at=state.due_at).update(due_at=now + _LOOK_AGAIN)
    elif row.filter(due_at=state.due_at).update(due_at=now + timedelta(seconds=_MAX_SECONDS)):
        began = time.monotonic()
        try:
            _run(state.model, {})
        except BatchlineError as error:
            logger.warning("cannot compute the quality of %s: %s", state.model, error)
            row.update(error=storable(str(error)))
        row.update(due_at=timezone.now() + timedelta(seconds=_REST * (time.monotonic() - began)))
    return True


def prune() -> None:
    """Delete the copies of uploads that killed processes left."""
    for folder in files.scratch().glob(f"{_FOLDER}*"):
        with suppress(FileNotFoundError):
            if folder.stat().st_mtime < time.time() - 2 * _MAX_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _run(model: RegisteredModel, order: dict[str, Any]) -> Any:
    if not _children.acquire(timeout=_WAIT_SECONDS):
        raise Unavailable("the server is busy with other feedback", retry_after=10)
    try:
        ran = subprocess.run(
            [sys.executable, "-P", "-m", __package__],
            input=msgspec.json.encode(order | {"model": model.name}),
            stdout=subprocess.PIPE,
            timeout=_MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise BatchlineError(f"the work on feedback took over {_MAX_SECONDS} s") from None
    finally:
        _children.release()
    if ran.returncode:
        raise BatchlineError(
            f"the process that works on feedback ended with the status {ran.returncode}; "
            "the server's log may say why, or its machine may lack memory"
        )
    reply = msgspec.json.decode(ran.stdout)
    if "error" in reply:
        raise error_from_code(**reply["error"])
    return reply["result"]
