"""Runs an inspection in a subprocess, so that a model's crash or hang cannot harm the worker."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from batchline.core.config.version_config import Batching, VersionConfig
from batchline.core.errors import BatchlineError, Cancelled, InvalidConfig, error_from_code
from batchline.core.versions import InspectionResult, Version
from workers.lifecycle.inspection.independence import untested
from workers.lifecycle.inspection.messages import (
    Calling,
    InspectionFailure,
    InspectionOutcome,
    InspectionRequest,
    Report,
)

_PRINTED_BYTES = 600


def inspect_version(
    version: Version, path: Path, device: str, keep_going: Callable[[], bool] = lambda: True
) -> tuple[VersionConfig, InspectionResult]:
    """Inspect a version in a subprocess, and return its completed config and inspection result.

    Raise BatchlineError, with the reason, if it cannot be served. `keep_going` is called about
    every second; when it returns False, this raises Cancelled.
    """
    with _started(InspectionRequest(version, str(path.absolute()), device)) as child:
        outcome = _await_outcome(child, version.config.batching, keep_going)
    return outcome.config, outcome.inspection


def retest_version(
    version: Version, path: Path, device: str, keep_going: Callable[[], bool]
) -> InspectionResult:
    """Test a ready version's batching with its present examples. Return the inspection result."""
    try:
        with _started(
            InspectionRequest(version, str(path.absolute()), device, retest=True)
        ) as child:
            return _await_outcome(child, version.config.batching, keep_going).inspection
    except Cancelled:
        raise
    except BatchlineError as error:
        return untested(version.inspection, version.config, f"the test failed ({error!s:.300})")


class _InspectionProcess:
    def __init__(self, process: subprocess.Popen[bytes], reports: int) -> None:
        assert process.stdout
        self.process = process
        self.printed = b""
        self._reports = reports
        self._unread = bytearray()
        self._selector = selectors.PollSelector()
        for source in (reports, process.stdout.fileno()):
            self._selector.register(source, selectors.EVENT_READ)

    def read(self, timeout: float) -> list[Report] | None:
        """Return the reports that arrive within `timeout`, or None once the process has ended."""
        ended = self.process.poll() is not None
        ready = self._selector.select(0 if ended else timeout)
        reports: list[Report] = []
        for key, _ in ready:
            data = os.read(key.fd, 2**20)
            if not data:
                self._selector.unregister(key.fd)
            elif key.fd != self._reports:
                self.printed = (self.printed + data)[-_PRINTED_BYTES:]
            else:
                self._unread += data
                *lines, self._unread = self._unread.split(b"\n")
                reports = [msgspec.json.decode(line, type=Report) for line in lines]
        return None if ended and all(key.fd != self._reports for key, _ in ready) else reports

    def ending(self) -> str:
        status = self.process.returncode
        if status >= 0:
            return f"the model exited with status {status} while it was loaded and tried"
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        how = f"signal {-status} ({signal.strsignal(-status)}){hint}"
        return f"the model crashed while it was loaded and tried, with {how}"


def _await_outcome(
    child: _InspectionProcess, limits: Batching, keep_going: Callable[[], bool]
) -> InspectionOutcome:
    outcome = None
    ask_at = time.monotonic()
    deadline = last_deadline = ask_at + limits.load_timeout_ms / 1000
    while (reports := child.read(0.1)) is not None:
        now = time.monotonic()
        for report in reports:
            if isinstance(report, InspectionFailure):
                raise error_from_code(report.code, report.message, report.path)
            if isinstance(report, InspectionOutcome):
                outcome = report
            deadline = min(last_deadline, now + limits.run_timeout_ms / 1000)
            if isinstance(report, Calling) and report.seconds:
                deadline = min(deadline, now + report.seconds)
        if outcome and outcome.final:
            return outcome
        if now >= ask_at:
            if not keep_going():
                raise Cancelled("the inspection was stopped")
            ask_at = now + 1
        if now >= deadline:
            reason = (
                f"loading timed out after {limits.load_timeout_ms} ms; "
                "if the model needs longer, raise batching.load_timeout_ms"
            )
            break
    else:
        reason = child.ending()
    if outcome:
        return outcome
    printed = child.printed.decode(errors="replace").strip()
    raise InvalidConfig(f"{reason}. It last printed: {printed}" if printed else reason)


@contextmanager
def _started(task: InspectionRequest) -> Iterator[_InspectionProcess]:
    """Start the subprocess, in a process group that ends with this block or with this process."""
    reports, their_reports = _pipe()
    their_lifeline, lifeline = _pipe()
    theirs = [their_reports.fileno(), their_lifeline.fileno()]
    with reports, their_reports, their_lifeline, lifeline, TemporaryFile() as request:
        request.write(msgspec.json.encode(task))
        request.seek(0)
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                "workers.lifecycle.inspection.child",
                *map(str, theirs),
            ],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=theirs,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        ) as process:
            try:
                their_reports.close()
                yield _InspectionProcess(process, reports.fileno())
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def _pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    return FileIO(reading, "r"), FileIO(writing, "w")
