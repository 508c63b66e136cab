"""Formats numbers for people, the same in the admin and on the command line."""

NOTHING = "–"  # noqa: RUF001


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
