"""Defines the signal that tells of rows deleted from the log, so that their labels go too."""

from django.dispatch import Signal

# Sent with `model`, a name; `ids`, each a request's id or an item's own; `items`, a list of
# (request id, item id); and `own`, the `own_ids` of those items. Any list may be empty.
erased = Signal()
