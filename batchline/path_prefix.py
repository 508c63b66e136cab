"""Adds and removes BATCHLINE_PATH_PREFIX, the path under which a proxy publishes the server.

Routes are matched without the prefix, and every path that the server hands out has it. Django's
`reverse` and `static` add it themselves.
"""

from django.conf import settings

PREFIX: str = settings.BATCHLINE_PATH_PREFIX
_FOLDER = f"{PREFIX}/"


def prefixed(path: str) -> str:
    """Return the path by which callers reach one of the server's own."""
    return PREFIX + path


def unprefixed(path: str) -> str:
    """Return a request's path without the prefix, which a proxy may already have removed."""
    if path.startswith(_FOLDER) or path == PREFIX:
        return path[len(PREFIX) :] or "/"
    return path
