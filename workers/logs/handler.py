"""Copies the worker's log records about a version to that version's log."""

import logging

from batchline.logs import BoundedFormatter
from workers.logs.sender import SENDER


class VersionLogHandler(logging.Handler):
    """Writes each record that has `extra={"uid": ...}`, with its traceback, to a version's log."""

    def __init__(self) -> None:
        super().__init__()
        # A record keeps the first text of its traceback, so the worker's own log gets this one too.
        self.setFormatter(BoundedFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        if uid := getattr(record, "uid", None):
            try:
                request = getattr(record, "request_id", None)
                SENDER.add(uid, (f"request {request}: " if request else "") + self.format(record))
            except Exception:
                self.handleError(record)


_HANDLER = VersionLogHandler()


def copy_records_to_version_logs() -> None:
    """Add the handler to the `workers` loggers. A second call changes nothing."""
    logging.getLogger("workers").addHandler(_HANDLER)
