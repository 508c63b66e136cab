"""Gives each request its id as it arrives, so that its reply, its errors and the logs agree."""

import os
from contextvars import ContextVar

REQUEST_ID_HEADER = "X-Request-Id"

_current: ContextVar[str] = ContextVar("request_id", default="")


def new_id() -> str:
    """Return a request id of 128 random bits."""
    return os.urandom(16).hex()


def begin_request() -> str:
    """Give a new id to the request that the running task serves, and return it."""
    _current.set(id := new_id())
    return id


def request_id() -> str:
    """Return the id of the request that the running task serves or, if there is none, a new one."""
    return _current.get() or new_id()
