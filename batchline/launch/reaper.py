"""Ending a process's children after it has died, however it died."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# Its input ends when the only process that holds the pipe's other end does.
_SCRIPT = 'while read -r line; do pgids=$line; done; [ -z "$pgids" ] || kill -s KILL -- $pgids'


class Reaper:
    """Starts children, each in a process group of its own that ends with this process.

    A group of its own also keeps Ctrl-C from a child, so that the parent chooses the order.
    """

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        self._groups.add(child.pid)
        self._report()
        return child

    def kill(self, child: subprocess.Popen[bytes]) -> None:
        """Kill whatever is left of the child's group."""
        if child.pid in self._groups:
            # macOS refuses a signal to a group of zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            self._groups.remove(child.pid)
            self._report()
        child.wait()

    def close(self) -> None:
        """Kill every group that is left."""
        self._shell.communicate()

    def _report(self) -> None:
        assert self._shell.stdin
        with suppress(BrokenPipeError):
            self._shell.stdin.write(b" ".join(b"-%d" % pid for pid in self._groups) + b"\n")
