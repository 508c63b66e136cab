"""Runs the programs of a build, within its limits and without the server's secrets."""

import os
import re
import selectors
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from django.conf import settings

from batchline.core.config.requirements import without_credentials
from batchline.core.errors import BatchlineError, Cancelled

# What a download or a compiler needs. A package's own build script sees these too.
_INHERITED = re.compile(
    r"PATH|HOME|NETRC|TMPDIR|LANG|LC_\w+|LD_LIBRARY_PATH|CC|CXX|SSL_CERT_(FILE|DIR)"
    r"|(?i:(https?|all|no)_proxy)"
)
_KEPT_LINES = 200
_MEASURE_SECONDS = 5
# The database and Redis may be on the same disk.
_SPARE_BYTES = 2**29


class BuildFailed(BatchlineError):
    """An environment could not be resolved or built."""


class OutOfRoom(BuildFailed):
    """A build has passed its limit of size, or has nearly filled the disk."""


class Steps:
    """Runs the steps of one build, which share a deadline and a limit of size.

    `say` gets each line of progress. When `keep_going` returns False, a step raises Cancelled.
    """

    def __init__(
        self, say: Callable[[str], object], keep_going: Callable[[], bool] = lambda: True
    ) -> None:
        self.say = say
        self._keep_going = keep_going
        self._deadline = time.monotonic() + settings.BATCHLINE_BUILD_TIMEOUT_SECONDS

    def check(self) -> None:
        """Raise if the build has been stopped, or has run out of time."""
        if not self._keep_going():
            raise Cancelled("the build was stopped")
        if time.monotonic() > self._deadline:
            seconds = settings.BATCHLINE_BUILD_TIMEOUT_SECONDS
            raise BuildFailed(f"it took over {seconds} s; raise BATCHLINE_BUILD_TIMEOUT_SECONDS")

    def run(
        self,
        command: Sequence[str | Path],
        folder: Path,
        variables: Mapping[str, str],
        *,
        shown: str = "",
        fills: Sequence[Path] = (),
        locks: Sequence[int] = (),
    ) -> None:
        """Run a program in `folder`. If it fails, raise BuildFailed with what it printed.

        Lines that match `shown` are progress. The folders in `fills` may grow by the limit of size.
        The program inherits `locks`, which therefore stay held if it outlives this process.
        """
        inherited = {name: text for name, text in os.environ.items() if _INHERITED.fullmatch(name)}
        printed: deque[str] = deque(maxlen=_KEPT_LINES)
        most = _size(fills) + settings.BATCHLINE_BUILD_BYTES
        with subprocess.Popen(
            # Models that are being served come first.
            ["nice", *command],
            cwd=folder,
            env=inherited | dict(variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=locks,
            start_new_session=True,
        ) as process:
            try:
                for line in self._lines(process, lambda: _check_size(folder, fills, most)):
                    printed.append(line)
                    if shown and re.match(shown, line):
                        self.say(line)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise BuildFailed(_cause(printed) or f"a step ended with status {process.returncode}")
        _check_size(folder, fills, most)

    def _lines(
        self, process: subprocess.Popen[bytes], measure: Callable[[], None]
    ) -> Iterator[str]:
        """Yield what a program prints, until it ends."""
        assert process.stdout
        unread, measure_at = b"", time.monotonic() + _MEASURE_SECONDS
        with selectors.PollSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while True:
                ended = process.poll() is not None
                ready = selector.select(0 if ended else 0.1)
                if data := os.read(process.stdout.fileno(), 2**16) if ready else b"":
                    *lines, unread = (unread[: 2**16] + data).split(b"\n")
                    yield from map(_redacted, lines)
                elif ended:
                    yield _redacted(unread)
                    return
                elif ready:
                    selector.unregister(process.stdout)
                self.check()
                if time.monotonic() > measure_at:
                    measure()
                    measure_at = time.monotonic() + _MEASURE_SECONDS


def _redacted(line: bytes) -> str:
    """Decode a line, and hide the credentials of the index and the channel."""
    text = line.decode(errors="replace").strip()
    for url in (settings.BATCHLINE_PACKAGE_INDEX, settings.BATCHLINE_CONDA_CHANNEL):
        if url.startswith("/"):
            continue
        # Split by hand, since a program quotes a URL whole when it cannot be parsed.
        login, _, address = url.split("://", 1)[-1].rpartition("@")
        host, _, path = address.rstrip("/").partition("/")
        if login:
            text = text.replace(f"{login}@", "****@")
        # Some indexes take their token in the path.
        if path:
            text = text.replace(f"{host}/{path}", f"{host}/****")
    return without_credentials(text)


def _cause(printed: Sequence[str]) -> str:
    """Return uv's account of a failure, or else the last line, as of a traceback."""
    lines = [line for line in printed if line]
    start = next((i for i, line in enumerate(lines) if line.startswith("error: ")), -1)
    text = " ".join(lines[start:]).removeprefix("error: ").replace(" cause: ", ": ")
    return text if len(text) <= 1500 else f"{text[:700]} ... {text[-800:]}"


def _check_size(folder: Path, fills: Sequence[Path], most: int) -> None:
    if fills and shutil.disk_usage(folder).free < _SPARE_BYTES:
        raise OutOfRoom("the disk is nearly full; make room on it")
    if _size(fills) > most:
        limit = settings.BATCHLINE_BUILD_BYTES
        raise OutOfRoom(f"it takes over {limit:,} bytes; raise BATCHLINE_BUILD_BYTES")


def _size(folders: Sequence[Path]) -> int:
    """Return the folders' size on disk. A walk in this process would slow its models."""
    if not folders:
        return 0
    found = subprocess.run(["du", "-sk", *folders], capture_output=True).stdout
    return 1024 * sum(map(int, re.findall(rb"^(\d+)\t", found, re.MULTILINE)))
