"""Linux's files in memory, which have no path to delete and go with their last descriptor."""

import ctypes

# From the C library, since conda's builds of Python leave it out of `os`.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
_CLOSE_ON_EXEC = 1

HAS_MEMORY_FILES = _memfd_create is not None


def memory_file(name: str) -> int:
    """The descriptor of a new, empty one."""
    assert _memfd_create
    descriptor: int = _memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("no file in memory could be made")
    return descriptor
