"""Locates the home, the folder that holds one installation's state, and the files in it."""

import hashlib
import json
import os
import secrets
import stat
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from batchline.core.errors import BatchlineError
from batchline.core.system.disk import replace_text

# A socket's path must fit 104 bytes on macOS and 108 on Linux.
_MAX_SOCKET_PATH = 100


@dataclass(frozen=True)
class Home:
    """The private folder that holds one installation's state."""

    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        """Return the home that BATCHLINE_HOME names, and create it if it is missing."""
        path = Path(os.environ.get("BATCHLINE_HOME") or "~/.batchline").expanduser().resolve()
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if stat.S_IMODE(path.stat().st_mode) != 0o700:
                path.chmod(0o700)
        except OSError as error:
            message = f"cannot use {path} as a private folder: {error.strerror}"
            raise BatchlineError(message, "BATCHLINE_HOME") from error
        return cls(path)

    @property
    def redis_folder(self) -> Path:
        """Return the folder where the Redis that `up` starts keeps its data."""
        return self.path / "redis"

    @property
    def redis_socket(self) -> Path:
        """Return the socket of the Redis that `up` starts, which only this user can reach.

        It is under /tmp if the home's path is too long for a socket, or would need quoting in a
        URL.
        """
        socket = self.path / "redis.sock"
        if len(bytes(socket)) <= _MAX_SOCKET_PATH and socket.as_uri() == f"file://{socket}":
            return socket
        folder = Path("/tmp") / f"batchline-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
            raise BatchlineError(f"{folder} is not a private folder of this user; remove it")
        return folder / f"{hashlib.sha256(bytes(self.path)).hexdigest()[:16]}.sock"

    def secret_key(self) -> str:
        """Return Django's secret key, which is made on first use."""
        path = self.path / "secret-key"
        if not path.exists():
            with FileLock(self.path / "secret-key.lock"):
                if not path.exists():
                    replace_text(path, secrets.token_urlsafe(48))
        return path.read_text().strip()

    def up_lock(self) -> FileLock:
        """Return the lock that `up` holds for as long as it runs."""
        return FileLock(self.path / "up.lock")

    def share_settings(self, variables: dict[str, str]) -> None:
        """Let commands that are given only this home see the variables that `up` was given."""
        replace_text(self.path / "up.json", json.dumps({"format": 1, "variables": variables}))

    def unshare_settings(self) -> None:
        (self.path / "up.json").unlink(missing_ok=True)

    def shared_settings(self) -> dict[str, str]:
        """Return the variables that a running `up` has shared, or nothing if none runs."""
        try:
            text = (self.path / "up.json").read_text()
        except FileNotFoundError:
            return {}
        try:
            with self.up_lock().acquire(blocking=False):
                return {}
        except Timeout:
            variables: dict[str, str] = json.loads(text)["variables"]
            return variables
