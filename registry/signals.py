"""Defines the signals through which other apps take part in the registry's changes.

Both are sent inside the transaction, with the model locked.
"""

from django.dispatch import Signal

# Sent with `move`, an entry of the history whose status has just become done.
move_done = Signal()

# Sent before a deletion, with `model` and `number`, which is None for the whole model. A receiver
# returns what still needs it, such as ["the job 3f2a"], and anything listed prevents the deletion.
deleting = Signal()
