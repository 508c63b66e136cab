"""Builds the log panel of a version's admin page."""

from typing import Any

from batchline.core.errors import BatchlineError
from registry.models import ModelVersion
from registry.versions.logs import read_log

_SHOWN_LINES = 200


def log_panel(version: ModelVersion, whole: bool) -> dict[str, Any]:
    """Return the log's last lines, or with `whole` all of them, or why they cannot be read."""
    try:
        lines = read_log(version, limit=None if whole else _SHOWN_LINES + 1)["lines"]
    except BatchlineError as error:
        return {"error": str(error)}
    shown = lines if whole else lines[-_SHOWN_LINES:]
    return {
        "lines": [(line["time"][5:19].replace("T", " "), line) for line in shown],
        "has_more": len(shown) < len(lines),
    }
