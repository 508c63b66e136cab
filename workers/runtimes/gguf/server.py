"""Starts llama.cpp's server on a private socket, and ends this process when that server fails."""

import fcntl
import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import httpx

from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import memory_limits
from workers.memory.host import free_bytes, own_bytes
from workers.runtimes.gguf.program import BUILD, SETTING

_FOLDER_PREFIX = "batchline-llama-"
# A socket's whole path may have about 100 bytes.
_MAX_TEMPORARY_PATH = 60
_STARTING_SECONDS = 60
_WATCH_SECONDS = 1
# The server allocates its caches as it loads. What grows far beyond that is a runaway template.
_GROWTH_BYTES = 4 * 2**30
# Its load may take this share of the memory that was free at its start, whatever its file asks for.
_FREE_SHARE = 0.95
# Once the server has requests, its messages may quote them. These say only why it gives up.
_FATAL = re.compile(r"\S+\.(c|cpp|cu|cuh|m|h):\d+: (GGML_ASSERT|fatal error)|CUDA error: ")
# While it loads: an error's text, without any template that it quotes.
_ERROR = re.compile(r"(?:[\d.]+ E |error: |(?=\S+:\d+: ))(.+?)(: \{[#%].*)?$")


class LlamaServer:
    """A running `llama-server`. Creating one waits for its load, or raises InvalidConfig.

    It shares the group of the model's process, and so ends with it. If it dies first, this process
    exits, and the worker recovers as it does from any model's crash. `template` replaces the
    model's chat template.
    """

    def __init__(self, command: Sequence[str], template: str) -> None:
        folder, key = _private_folder(), secrets.token_urlsafe()
        self._socket = str(folder / "server.sock")
        self._headers = {"authorization": f"Bearer {key}"}
        self._serving = False
        self._errors: deque[str] = deque(maxlen=20)
        command = [*command, "--host", self._socket]
        if template:
            (folder / "chat.jinja").write_text(template, encoding="utf-8")
            command += ["--chat-template-file", str(folder / "chat.jinja")]
        # Such a variable can turn on anything, including a shell for callers.
        variables = {n: value for n, value in os.environ.items() if not n.startswith("LLAMA_")}
        most = int(_FREE_SHARE * free_bytes(memory_limits()))
        self._process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables | {"LLAMA_API_KEY": key},
            # It inherits the pipe through which the worker's death ends this process group.
            close_fds=False,
        )
        self._reader = threading.Thread(target=self._read, name="llama output", daemon=True)
        self._reader.start()
        # It would write a line to the version's log for each call.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._http = httpx.Client(**self._options(httpx.HTTPTransport))
        self.client = httpx.AsyncClient(**self._options(httpx.AsyncHTTPTransport))
        self._await_load(command[0], most)

    def watch(self, busy: Callable[[], bool], patience_seconds: Callable[[], float]) -> None:
        """End the server if it is `busy` but computes nothing for too long, or if it swells."""
        arguments = busy, patience_seconds, 2 * own_bytes(self._process.pid) + _GROWTH_BYTES
        threading.Thread(target=self._watch, args=arguments, name="watch", daemon=True).start()

    def properties(self) -> dict[str, Any]:
        return dict(self._http.get("/props").raise_for_status().json())

    def await_death(self) -> None:
        """Wait a moment, in which a dying server ends this process before an item is blamed."""
        self._reader.join(1)

    def _options(self, transport: Callable[..., Any]) -> dict[str, Any]:
        # No connection is kept, since each would hold one of the server's threads.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return {
            "transport": transport(uds=self._socket, limits=limits, verify=False),
            "base_url": "http://llama",
            "headers": self._headers,
            "timeout": None,
            "trust_env": False,
        }

    def _await_load(self, program: str, most: int) -> None:
        while self._reader.is_alive():
            # Only Linux tells the mapped weights, which need not fit, from the rest.
            if sys.platform == "linux" and own_bytes(self._process.pid) > most:
                self._process.kill()
                raise InvalidConfig(
                    f"loading it took the {most >> 20} MiB that were free; lower "
                    "runtime_options.slots or context_tokens, or check its chat template"
                )
            with suppress(httpx.TransportError):
                if self._http.get("/health", timeout=_WATCH_SECONDS).is_success:
                    self._serving = True
                    return
            self._reader.join(0.02)
        # Its later errors only repeat that the load has failed.
        cause = "; ".join(list(dict.fromkeys(self._errors))[:2]) or f"it {self._ending()}"
        if cause.startswith("invalid argument"):
            raise InvalidConfig(
                f"{program} does not take the flags of llama.cpp {BUILD} ({cause:.200}); name one "
                f"that does in {SETTING}, or take it off PATH so that {BUILD} is downloaded"
            )
        raise InvalidConfig(f"llama.cpp cannot load it: {cause:.1000}")

    def _read(self) -> None:
        assert self._process.stdout
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if not self._serving or _FATAL.match(line):
                print(line, file=sys.stderr)
            if not self._serving and (error := _ERROR.match(line)):
                self._errors.append(error[1])
        self._process.wait()
        if self._serving:
            self._end(self._ending())

    def _watch(self, busy: Callable[[], bool], patience: Callable[[], float], most: int) -> None:
        counts, since = b"", time.monotonic()
        while True:
            time.sleep(_WATCH_SECONDS)
            if not busy():
                since = time.monotonic()
                continue
            if own_bytes(self._process.pid) > most:
                self._end(f"grew past {most >> 20} MiB")
            # They count its calls of the model, and it gives them only between two calls.
            with suppress(httpx.TransportError):
                if (now := self._http.get("/metrics", timeout=patience()).content) != counts:
                    counts, since = now, time.monotonic()
            if time.monotonic() - since > patience():
                self._end(f"computed nothing for {patience():g} s, its run_timeout_ms")

    def _ending(self) -> str:
        if (status := self._process.returncode) >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    def _end(self, cause: str) -> NoReturn:
        print(f"llama.cpp's server {cause}", file=sys.stderr, flush=True)
        self._process.kill()
        os._exit(1)


def _private_folder() -> Path:
    """Make a folder that only this user can enter, and delete those of servers that have ended.

    A model's process is ended by SIGKILL, so it holds a lock on its folder instead of deleting it.
    """
    usual = tempfile.gettempdir()
    parent = Path(usual if len(os.fsencode(usual)) <= _MAX_TEMPORARY_PATH else "/tmp")
    for old in parent.glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            found = old.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > _STARTING_SECONDS:
                os.close(_lock(old))
                shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent))
    # The lock also keeps systemd from clearing the folder.
    _lock(folder)
    return folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
