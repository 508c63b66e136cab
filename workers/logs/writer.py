"""Takes a version's lines from any thread, and from the pipes of its processes."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from workers.logs.sender import LINE_BYTES, SENDER

_PIPE_BYTES = 1 << 16
# A process that prints without end waits for its pipe, and takes little of the worker's time.
_READ_PAUSE_SECONDS = 0.01


@dataclass(frozen=True)
class VersionLog:
    """Writes to one version's log. Each line is also repeated in the worker's own log."""

    uid: str
    # The version as `model@number`, for the worker's own log.
    name: str = ""

    def write(self, text: str) -> None:
        """Add one or more whole lines. This never waits for Redis, and never raises."""
        SENDER.add(self.uid, text, repeat_as=self.name or self.uid)

    def progress(self, text: str) -> None:
        """Add lines that tell how far a build has come. `register` prints them while it waits."""
        SENDER.add(self.uid, text, repeat_as=self.name or self.uid, progress=True)

    def flush(self) -> None:
        """Send the lines that wait, and return when Redis has them or has failed."""
        SENDER.flush(self.uid)

    def capture(
        self, pipe: IO[bytes], also: Callable[[bytes], None] = lambda _: None
    ) -> threading.Thread:
        """Start a thread that copies a process's output to the log, and closes the pipe at its end.

        Join the thread after the process has ended, to be sure of its last lines. `also` gets each
        piece that is read.
        """
        thread = threading.Thread(target=self._copy, args=[pipe, also], name="output", daemon=True)
        thread.start()
        return thread

    def _copy(self, pipe: IO[bytes], also: Callable[[bytes], None]) -> None:
        unfinished = b""
        with pipe:
            while chunk := os.read(pipe.fileno(), _PIPE_BYTES):
                also(chunk)
                lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
                if newline:
                    self.write((lines + newline).decode(errors="replace"))
                # A progress bar redraws its line after each carriage return.
                unfinished = unfinished[unfinished.rfind(b"\r", 0, -1) + 1 :][: LINE_BYTES + 1]
                time.sleep(_READ_PAUSE_SECONDS)
        self.write(unfinished.decode(errors="replace"))


def version_log(uid: str, name: str = "") -> VersionLog:
    """Return the log of the version with this uid. `name` is the version as `model@number`."""
    return VersionLog(uid, name)
