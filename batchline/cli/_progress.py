"""Shows the progress of a job on stderr."""

import sys
from collections.abc import Mapping
from typing import Any, Self

from batchline.cli._tables import printable


class JobProgress:
    """A bar of a job's rows, with each of its notes and warnings once above it."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, job: Mapping[str, Any]) -> None:
        from tqdm import tqdm

        for news in [*(f"note: {note}" for note in job["notes"]), job["warning"]]:
            if news and news not in self._told:
                self._told.add(news)
                tqdm.write(printable(news), sys.stderr)
        if not job["rows"]:
            return
        if self._bar is None:
            # A log gets a line now and then, where a terminal gets a moving bar.
            pause = 0.2 if sys.stderr.isatty() else 10
            self._bar = tqdm(total=job["rows"], unit=" rows", mininterval=pause, smoothing=0.1)
        if job["errors"]:
            self._bar.set_postfix(failed=job["errors"], refresh=False)
        self._bar.update(job["done_rows"] - self._bar.n)
