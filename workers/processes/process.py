"""Starts a model's process, talks to it within deadlines, and ends it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from batchline.core.versions import Version
from workers.environments.environment import Environment
from workers.execution.model_errors import BrokenProcess
from workers.logs import version_log
from workers.processes import messages
from workers.processes.channel import Channel
from workers.processes.variables import model_variables
from workers.runtimes.remote.access import grant_for

_MAIN = str(Path(__file__).with_name("main.py"))
# How often a wait looks at the deadline, and at whether the process lives.
_LOOK_SECONDS = 0.05
_PRINTED_BYTES = 600


class ProcessEnded(BrokenProcess):
    """A model's process has crashed or exited. The message says how."""


class ProcessTimedOut(ProcessEnded):
    """A model's process passed its deadline, and was killed."""


class ModelProcess:
    """A model's process, with all that it starts. It ends with `close`, or with the worker.

    One thread at a time may talk to it. When it has died or passed `deadline`, a time of
    `time.monotonic`, it is closed and ProcessEnded is raised. What it prints goes to its version's
    log, and the end of that is in `printed`.
    """

    def __init__(self, version: Version, environment: Environment | None, threads: int) -> None:
        self.deadline = 0.0
        self.printed = b""
        # An environment is not collected while this refers to it.
        self._environment = environment
        self._has_server = version.config.runtime == "gguf"
        self._closing = threading.Lock()
        grant = grant_for(version.config) if version.config.runtime == "remote" else None
        python = [environment.python, "-I"] if environment else [sys.executable, "-P"]
        self._socket, their_end = socket.socketpair()
        reading, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb", 0)
        with their_end, os.fdopen(reading, "rb", 0):
            theirs = their_end.fileno(), reading
            self._process = subprocess.Popen(
                [*map(str, python), "-u", "-X", "utf8", _MAIN, *map(str, theirs)],
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=theirs,
                env=model_variables(threads, environment is None),
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._socket.settimeout(_LOOK_SECONDS)
        self._channel = Channel(self._socket, messages.Reply, self.check)
        assert self._process.stdout
        log = version_log(version.uid, str(version))
        self._reader = log.capture(self._process.stdout, self._keep_end)
        if grant:
            self.deadline = time.monotonic() + version.config.batching.load_timeout_ms / 1000
            self.send(grant)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def find_server(self) -> int | None:
        """Return the id of the llama.cpp server that holds its model, once that is loaded."""
        with suppress(psutil.Error, IndexError):
            if self._has_server:
                return psutil.Process(self.pid).children(recursive=True)[-1].pid
        return None

    def check(self) -> None:
        """Raise ProcessEnded if the process has died or is overdue. A wait calls this often."""
        # A death counts from the look after it was seen, so that a last message is read first.
        if self._process.returncode is not None:
            self._ended()
        if self.alive and time.monotonic() > self.deadline:
            # It answers this by printing where it is.
            self._process.send_signal(signal.SIGUSR2)
            self._await_exit()
            self.close()
            raise ProcessTimedOut("passed its run_timeout_ms")

    def send(self, request: messages.Request) -> None:
        try:
            self._channel.send(request)
        except OSError:
            self._ended()

    def receive(self) -> Any:
        """Return the next reply, or raise the error that it holds."""
        try:
            reply = self._channel.receive()
        except (OSError, msgspec.DecodeError):
            self._ended()
        if isinstance(reply, messages.Failure):
            raise reply.error()
        return reply

    def ask(self, request: messages.Request, seconds: float) -> Any:
        """Send a request and return its reply. Each call of the model may take `seconds`."""
        self.deadline = time.monotonic() + seconds
        self.send(request)
        while isinstance(reply := self.receive(), messages.Calling):
            self.deadline = time.monotonic() + seconds
        return reply

    def close(self) -> None:
        """Kill the process and its group, and wait for its last output. It may be called again."""
        with self._closing:
            if self._lifeline.closed:
                return
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()
            self._socket.close()
            # A process that is stuck in a driver may not die for long.
            self._await_exit(5)
            self._reader.join(0.5)
            self._environment = None

    def failed_load(self, ended: ProcessEnded, version: Version) -> str:
        """Return why the version's load failed, given how this process ended during it."""
        reason = f"the model {ended} while it was loaded and tried"
        if isinstance(ended, ProcessTimedOut):
            reason = (
                f"loading timed out after {version.config.batching.load_timeout_ms} ms; "
                "if the model needs longer, raise batching.load_timeout_ms"
            )
        return reason

    def _ended(self) -> NoReturn:
        self._await_exit()
        status = self._process.returncode
        self.close()
        if status is None:
            raise ProcessEnded("broke its connection to the worker") from None
        if status >= 0:
            raise ProcessEnded(f"exited with status {status}") from None
        hint = "; that happens when memory runs out" if -status == signal.SIGKILL else ""
        how = f"signal {-status} ({signal.strsignal(-status)}{hint})"
        raise ProcessEnded(f"crashed with {how}") from None

    def _await_exit(self, seconds: float = 0.5) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _keep_end(self, output: bytes) -> None:
        self.printed = (self.printed + output)[-_PRINTED_BYTES:]
