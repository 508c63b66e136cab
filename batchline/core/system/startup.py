"""Spares a process needless work while it starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Each copy of OpenBLAS, such as numpy's and SciPy's, has its threads spin for a tenth of a second
# when it loads and after every call. This makes it 2**24 cycles, a few milliseconds.
BRIEF_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "24"}


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from walking the modules that the block imports, now or later.

    No object that exists at the block's end is ever collected, so use it only as a process starts.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()
