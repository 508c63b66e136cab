"""Defines the signal through which other apps take part in the registry's changes.

It is sent inside the transaction, with the model locked.
"""

from django.dispatch import Signal

# Sent before a deletion, with `model` and `number`, which is None for the whole model. A receiver
# returns what still needs it, such as ["the job 3f2a"], and anything listed prevents the deletion.
deleting = Signal()
