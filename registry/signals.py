"""Where what is built on the registry takes part in its changes.

Both are sent inside the transaction, with the model locked.
"""

from django.dispatch import Signal

# With `move`, an entry of the history that has just become done.
move_done = Signal()

# With `model`, and `number` unless the whole model is to go. A receiver returns a list of what
# needs it, such as ["the job 3f2a"], and anything listed prevents the deletion.
deleting = Signal()
