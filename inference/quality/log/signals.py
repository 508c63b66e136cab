"""Defines the signals that tell of rows removed from the log, so that their labels go too."""

from django.dispatch import Signal

# Sent with `model`, a name; `ids`, each a request's id or an item's own; and `items`, a list of
# (request id, item id). Whatever is kept of any of them must go. Either list may be empty.
erased = Signal()
# Sent with `version` and `before`, once that version's older rows have been removed.
expired = Signal()
