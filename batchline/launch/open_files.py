"""Raises the limit on open files, which every connection and model process counts against."""

import resource
from contextlib import suppress

_WANTED = 65_536


def raise_open_files_limit() -> None:
    """Raise the soft limit, often 1,024 or 256, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    # macOS calls its hard limit infinite, and refuses what is over the kernel's own.
    while soft != resource.RLIM_INFINITY and wanted > soft:
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        wanted //= 2
