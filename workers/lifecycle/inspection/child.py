"""Runs as the inspecting subprocess. Reports have a pipe of their own, so the model may print."""

import fcntl
import os
import select
import signal
import sys
from pathlib import Path

import msgspec

from batchline.core.errors import BatchlineError, encodable
from workers.lifecycle.inspection.messages import InspectionFailure, InspectionRequest, Report
from workers.lifecycle.inspection.steps import inspect, retest
from workers.lifecycle.loading import explained


def main(reports: int, lifeline: int) -> None:
    """Inspect the version named on standard input. The arguments are two pipes' descriptors."""
    _die_with_parent(lifeline)
    os.set_inheritable(reports, False)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=InspectionRequest)
    with os.fdopen(reports, "wb") as pipe:

        def send(report: Report) -> None:
            pipe.write(msgspec.json.encode(report) + b"\n")
            pipe.flush()

        try:
            with explained(Path(request.path)):
                steps = retest if request.retest else inspect
                steps(request.version, Path(request.path), request.device, send)
        except BatchlineError as error:
            message = encodable(str(error.message))
            send(InspectionFailure(error.code, message, error.path))
    # Threads that the model started must not keep this process.
    _exit()


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel signal this process group when the parent's end of the pipe closes.

    A watching thread would not run while native code holds the interpreter's lock.
    """
    # SIGIO ends a process on Linux; other systems ignore it unless it has a handler.
    signal.signal(signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else _exit)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(lifeline, select.POLLIN)
    if watch.poll(0):
        _exit()


def _exit(*_: object) -> None:
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
