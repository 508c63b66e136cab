"""Kills a process's children after it has died, however it died."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# Its input ends when the only process that holds the pipe's other end does.
_SCRIPT = 'while read -r line; do pgids=$line; done; [ -z "$pgids" ] || kill -s KILL -- $pgids'


class Reaper:
    """Starts children, each in a process group of its own that is killed when this process ends.

    A small shell script outlives this process to do that. The separate group also keeps Ctrl-C from
    a child, so that the parent chooses the order in which they stop.
    """

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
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
        self._children.append(child)
        self._report()
        return child

    def kill(self, child: subprocess.Popen[bytes]) -> None:
        """Kill whatever is left of the child's group."""
        if child in self._children:
            # macOS refuses a signal to a group of zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            self._children.remove(child)
            self._report()
        child.wait()

    def close(self) -> None:
        """Kill every group that is left."""
        while self._children:
            self.kill(self._children[-1])
        self._shell.communicate()

    def _report(self) -> None:
        assert self._shell.stdin
        with suppress(BrokenPipeError):
            self._shell.stdin.write(b" ".join(b"-%d" % c.pid for c in self._children) + b"\n")
