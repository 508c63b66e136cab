"""Creates Linux's anonymous files in memory, which are freed with their last descriptor."""

import ctypes

# From the C library, since conda's builds of Python leave it out of `os`.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
_CLOSE_ON_EXEC = 1

HAS_MEMORY_FILES = _memfd_create is not None


def memory_file(name: str) -> int:
    """Create an empty file in memory, and return its descriptor."""
    assert _memfd_create
    descriptor: int = _memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("no file in memory could be made")
    return descriptor
