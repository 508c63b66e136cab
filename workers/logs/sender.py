"""Holds versions' lines in bounded buffers, and sends them to Redis from a thread."""

import logging
import os
import socket
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from batchline.core.formatting import plain_text
from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.version_logs import LogLine, add_lines
from registry.redis_client import shared_redis

logger = logging.getLogger(__name__)
# What a model prints has no level, so BATCHLINE_LOG_LEVEL does not hide it.
output_logger = logging.getLogger("workers.output")
output_logger.setLevel(logging.INFO)

LINE_BYTES = 1000
BUFFERED_LINES = 1000
LINES_PER_SECOND = 200
_TICK_SECONDS = 0.1
_RETRY_SECONDS = 1


class _Written(NamedTuple):
    at: float
    text: str
    repeat_as: str | None
    progress: bool


@dataclass
class _Buffer:
    """One version's lines. When it is full the oldest go, since a failure is told by the last."""

    written: deque[_Written] = field(default_factory=lambda: deque(maxlen=BUFFERED_LINES))
    dropped: int = 0
    # Lines that the worker's own log has, and Redis has not. One more, for the note of a gap.
    unsent: deque[LogLine] = field(default_factory=lambda: deque(maxlen=BUFFERED_LINES + 1))
    send_at: float = 0


class LogSender:
    """Sends each version's lines at a bounded rate. Its thread runs only while lines wait."""

    # Set in a process whose lines could quote private rows. They are then dropped.
    muted = False

    def __init__(self) -> None:
        self._reset()
        # A worker's child has neither its parent's thread nor the duty to send its lines.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._buffers: defaultdict[str, _Buffer] = defaultdict(_Buffer)
        self._running = False
        # Never held while Redis or a log handler is called.
        self._lock = threading.RLock()
        # Keeps the lines in order when `flush` and the thread send at once.
        self._sending = threading.Lock()

    def add(
        self, uid: str, text: str, repeat_as: str | None = None, progress: bool = False
    ) -> None:
        """Buffer the lines of `text`. With `repeat_as`, the worker's log gets them by that name."""
        if not text or self.muted:
            return
        now, text = time.time(), text.removesuffix("\n")
        lines = [
            _Written(now, _last_drawn(line), repeat_as, progress)
            for line in text.rsplit("\n", BUFFERED_LINES)[-BUFFERED_LINES:]
        ]
        with self._lock:
            buffer = self._buffers[uid]
            buffer.dropped += max(0, len(buffer.written) + text.count("\n") + 1 - BUFFERED_LINES)
            buffer.written.extend(lines)
            if not self._running:
                # If no thread can be started now, the next line tries again.
                with suppress(RuntimeError):
                    threading.Thread(target=self._run, name="version-logs", daemon=True).start()
                    self._running = True

    def flush(self, uid: str | None = None) -> None:
        """Send one version's lines now, or those of all, whatever their rate, until Redis fails."""
        for name in [uid] if uid else list(self._buffers):
            if not self._send(name):
                break

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                now = time.monotonic()
                due = [uid for uid, buffer in self._buffers.items() if buffer.send_at <= now]
                if not self._buffers:
                    self._running = False
                    return
            for uid in due:
                self._send(uid)

    def _send(self, uid: str) -> bool:
        """Send a version's lines, or drop its buffer if it has none. Return False on a failure."""
        with self._sending:
            with self._lock:
                buffer = self._buffers[uid]
                written, dropped = list(buffer.written), buffer.dropped
                buffer.written.clear()
                buffer.dropped = 0
                if not written and not buffer.unsent:
                    del self._buffers[uid]
                    return True
            if dropped:
                note = f"[{dropped:,} lines came too fast, and were left out]"
                written.insert(0, written[0]._replace(text=note))
            host = socket.gethostname()
            for at, raw, repeat_as, progress in written:
                text = _shown(raw)
                buffer.unsent.append(LogLine(int(at * 1000), host, text, progress))
                if repeat_as:
                    output_logger.info("%s", text, extra={"version": repeat_as})
            pause = len(written) / LINES_PER_SECOND
            try:
                add_lines(shared_redis(), uid, buffer.unsent)
                buffer.unsent.clear()
            except REDIS_ERRORS as error:
                logger.debug("could not store a version's log: %s", error)
                pause = max(pause, _RETRY_SECONDS)
            buffer.send_at = time.monotonic() + pause
            return not buffer.unsent


def _last_drawn(line: str) -> str:
    """Return the start of what a progress bar's carriage returns would leave on a terminal."""
    return line.rstrip("\r").rpartition("\r")[2][: LINE_BYTES + 1]


def _shown(line: str) -> str:
    """Return a line as plain text, cut to `LINE_BYTES`."""
    encoded = plain_text(line).encode()
    cut = max(len(line), len(encoded)) > LINE_BYTES
    return encoded[:LINE_BYTES].decode(errors="ignore") + ("…" if cut else "")


SENDER = LogSender()
