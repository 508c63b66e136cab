"""Formats log lines, as JSON for machines or as short text for a terminal."""

import logging
import sys
from datetime import UTC, datetime
from typing import Any

import orjson

from batchline.core.errors import encodable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """Return what the logging call passed as `extra`, such as the request's id."""
    return {
        name: value
        for name, value in vars(record).items()
        if name not in _STANDARD and isinstance(value, str | int | float | list)
    }


class BoundedFormatter(logging.Formatter):
    """Formats a record as its message, followed by a traceback of bounded size."""

    def formatException(self, ei: Any) -> str:
        """Cut each line of a traceback, since an exception may quote a whole input."""
        return "\n".join(line[:2000] for line in super().formatException(ei).split("\n", 400))


class JsonFormatter(BoundedFormatter):
    """Formats a record as one line of JSON, with its extra fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": encodable(record.getMessage()),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = encodable(self.formatException(record.exc_info))
        return orjson.dumps(line, default=str).decode()


class TextFormatter(BoundedFormatter):
    """Formats a record as a short line for a terminal, with its extra fields."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value!r}" for name, value in _fields(record).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {record.message}{fields}"


def formatter(style: str) -> logging.Formatter:
    """Return the formatter for a style. "auto" is text on a terminal, and JSON elsewhere."""
    text = style == "text" or (style == "auto" and sys.stderr.isatty())
    return TextFormatter() if text else JsonFormatter()
