"""Takes a request from any protocol to the queue, and its results back.

Read it in this order: `submit` checks a caller's request, `dispatch` queues it, and `context` holds
the connections to Redis that carry it.
"""
