"""Real processes for tests. None outlives the test run, even one that is killed."""

import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from functools import cache

import psutil

from batchline.launch.reaper import Reaper

_reaper = cache(Reaper)
# Two threads must not make a reaper each, since one cannot kill the other's children.
_starting = threading.Lock()
# A run that a shell put in the background ignores Ctrl-C, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_until(condition, what="the condition", timeout=90, interval=0.05):
    """The first true value of `condition()`. `what` may be a function that makes the text."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def free_port():
    return free_ports(1)[0]


def is_running(process):
    """For a psutil process. A zombie has ended."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A program in a process group of its own, with both of its outputs in one file."""

    def __init__(self, arguments, log_path, **options):
        self.arguments = [str(argument) for argument in arguments]
        self.log_path = log_path
        with _starting, log_path.open("ab") as log:
            self.popen = _reaper().start(self.arguments, stdout=log, stderr=log, **options)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def children(self):
        """Every descendant, as psutil processes."""
        return psutil.Process(self.pid).children(recursive=True)

    def wait_until(self, condition, what):
        """Fails at once, with the log, if the process ends first."""

        def check():
            assert self.alive, f"{self.arguments} ended before {what}:\n{self.log[-4000:]}"
            return condition()

        return wait_until(check, lambda: f"{what}:\n{self.log[-4000:]}")

    def send_signal(self, number):
        """To the process alone, not to its children."""
        self.popen.send_signal(number)

    def wait(self, timeout=90):
        return self.popen.wait(timeout)

    def terminate(self, number=signal.SIGTERM):
        """Ask it to stop, and return its exit status."""
        self.send_signal(number)
        try:
            return self.wait()
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def kill(self):
        """SIGKILL to its whole group."""
        _reaper().kill(self.popen)
