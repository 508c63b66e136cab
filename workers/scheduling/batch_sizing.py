"""Adapts the batch size of a constant-cost version to how long its last turn took."""

# A claim costs more than a batch of the quickest models, so a turn this long may hold several.
QUICK_SECONDS = 0.002
# Background work gives way between batches, so its turn can be longer.
BACKGROUND_SECONDS = 0.025
_MAX_BATCHES = 16
# On a CPU, a longer call gains nothing from its size: it outgrows the caches, and its first item
# waits for the last.
_LONG_SECONDS = 0.5
_FEWEST_ITEMS = 4


def quick_items(max_items: int, ran: int, seconds: float, target_seconds: float) -> int:
    """Return how many items fit in `target_seconds`, given that `ran` items took `seconds`."""
    return min(int(ran * target_seconds / seconds), _MAX_BATCHES * max_items)


def cpu_batch(size: int, max_items: int, ran: int, seconds: float) -> int:
    """Return the next batch size on a CPU: smaller after a long turn, doubled after a short one."""
    if seconds > 2 * _LONG_SECONDS:
        return min(max(int(ran * _LONG_SECONDS / seconds), _FEWEST_ITEMS), size)
    if ran >= size and seconds < _LONG_SECONDS / 2:
        return min(2 * size, max_items)
    return size
