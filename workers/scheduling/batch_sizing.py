"""Works out from a constant-cost version's last turn how many items its next claim may hold."""

# A claim costs more than a batch of the quickest models, so a turn this long may hold several.
QUICK_SECONDS = 0.002
# Background work gives way between batches, so its turn can be longer.
BACKGROUND_SECONDS = 0.025
_MAX_BATCHES = 16


def quick_items(max_items: int, ran: int, seconds: float, target_seconds: float) -> int:
    """Return how many items fit in `target_seconds`, given that `ran` items took `seconds`."""
    return min(int(ran * target_seconds / seconds), _MAX_BATCHES * max_items)
