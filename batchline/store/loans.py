"""A waiting caller's large tensor, lent to a worker on the same machine without Redis.

A loan is a file in memory that only this process holds, so a kill leaves nothing behind. A worker
reaches it through /proc, which works on Linux, for the same user and in the same container.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# Each takes a file descriptor.
_MAX_LOANS = 256
# After a worker of a pool could not reach a loan, that pool's tensors go through Redis this long.
_APART_SECONDS = 3600


class Loan:
    def __init__(self, name: str, data: memoryview) -> None:
        """`name` must be random: it tells this file from whatever another machine has there."""
        self._file = os.fdopen(os.memfd_create(name), "wb")
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._file.write(data)
        self._file.flush()

    def end(self) -> None:
        self._file.close()


class Lender:
    def __init__(self) -> None:
        self._room = _MAX_LOANS if hasattr(os, "memfd_create") else 0
        self._apart_until: dict[str, float] = {}

    def lend(self, blobs: Mapping[str, memoryview], pool: str) -> dict[str, Loan]:
        """A loan for each blob, or for none."""
        if len(blobs) <= self._room and time.monotonic() > self._apart_until.get(pool, 0):
            with suppress(OSError):
                loans = {name: Loan(name, data) for name, data in blobs.items()}
                self._room -= len(loans)
                return loans
        return {}

    def end(self, loans: dict[str, Loan]) -> None:
        while loans:
            loans.popitem()[1].end()
            self._room += 1

    def give_up(self, pool: str) -> None:
        self._apart_until[pool] = time.monotonic() + _APART_SECONDS


def borrow(name: str, path: str) -> bytes | None:
    """None if the loan has ended or is out of reach."""
    target = Path(f"/memfd:{name} (deleted)")
    try:
        if Path(path).readlink() != target:
            return None
        # The number may have gone to another file meanwhile, which must not be waited on.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", 0) as file:
            same = Path(f"/proc/self/fd/{file.fileno()}").readlink() == target
            return file.readall() if same else None
    except OSError:
        return None
