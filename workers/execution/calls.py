"""Times the calls of a model."""

import time
from collections.abc import Callable


class Calls:
    """Records the size and the seconds of each call of a model. It is an executor's `Watch`.

    `beat` is called as each call begins and ends, so that its deadline can be set.
    """

    def __init__(self, beat: Callable[[], None] = lambda: None) -> None:
        self.timings: list[tuple[int, float]] = []
        self._beat = beat
        self._size, self._began = 0, 0.0

    def __call__(self, size: int) -> "Calls":
        self._size = size
        return self

    def __enter__(self) -> None:
        self._beat()
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.timings.append((self._size, time.monotonic() - self._began))
        self._beat()
