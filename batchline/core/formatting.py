"""Formats numbers and text for people, the same in the admin and on the command line."""

import re

NOTHING = "–"  # noqa: RUF001
# The sequences that set a terminal's colours or move its cursor.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters but the tab, marks that break or reorder a line, and halves of surrogate pairs.
_UNSHOWN = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def amount(value: float | None) -> str:
    """Format a number with three digits, or whole if it has more."""
    if value is None:
        return NOTHING
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NOTHING
    if milliseconds >= 1000:
        return f"{amount(milliseconds / 1000)} s"
    return f"{amount(milliseconds)} ms"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{amount(100 * share)}%"


def plain_text(line: str) -> str:
    """Return a line that a terminal only shows: without colours, and with controls spelled out."""
    return _UNSHOWN.sub(lambda found: ascii(found[0])[1:-1], _TERMINAL_CODE.sub("", line))
