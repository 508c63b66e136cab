"""A remote server's registry, through its management API."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from batchline.client.connection import Connection
from batchline.core.config import VersionConfig
from batchline.core.errors import BatchlineError, NotFound
from batchline.core.names import check_name

Data = dict[str, Any]


class Remote:
    def __init__(self, connection: Connection) -> None:
        self._call = connection.call

    def add_version(
        self,
        name: str,
        folder: Path,
        config: VersionConfig,
        *,
        origin: str,
        trust_code: bool,
        progress: Callable[[int], object],
    ) -> Data:
        """Upload the folder's files, a chunk at a time."""
        # Learn that the key is wrong before sending gigabytes, not after.
        with suppress(NotFound):
            self._call("GET", _model(name))
        form = _Form()
        form.add("config", msgspec.json.encode(config))
        form.add("origin", origin.encode(errors="replace"))
        form.add("trust_code", b"true" if trust_code else b"false")
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            form.add("path", file.relative_to(folder).as_posix().encode(errors="replace"))
            form.add("file", file)
        route = f"{_model(name)}/versions"
        body, headers = form.chunks(progress), form.headers()
        return dict(self._call("POST", route, patient=True, content=body, headers=headers))

    def version(self, name: str, number: int) -> Data:
        return dict(self._call("GET", f"{_model(name)}/versions/{number}"))

    def set_alias(self, name: str, alias: str, number: int) -> Data:
        return dict(self._call("PUT", _alias(name, alias), patient=True, json={"version": number}))

    def roll_back(self, name: str, alias: str) -> Data:
        return dict(self._call("POST", f"{_alias(name, alias)}/rollback", patient=True))

    def create_key(self, name: str, **fields: Any) -> Data:
        return dict(self._call("POST", "keys", json=msgspec.to_builtins({"name": name, **fields})))

    def revoke_key(self, name: str) -> None:
        self._call("DELETE", f"keys/{quote(name, safe='', errors='replace')}")


def _model(name: str) -> str:
    return f"models/{check_name(name, 'model')}"


def _alias(name: str, alias: str) -> str:
    return f"{_model(name)}/aliases/{check_name(alias, 'alias')}"


class _Form:
    """A multipart body of known length. Unlike httpx's, it holds one file open at a time."""

    def __init__(self) -> None:
        self._boundary = secrets.token_hex(16)
        self._parts: list[bytes | tuple[Path, int]] = []
        self._end = f"--{self._boundary}--\r\n".encode()

    def add(self, name: str, value: bytes | Path) -> None:
        filename = "" if isinstance(value, bytes) else '; filename="file"'
        head = f'--{self._boundary}\r\nContent-Disposition: form-data; name="{name}"{filename}'
        content = value if isinstance(value, bytes) else (value, value.stat().st_size)
        self._parts += [f"{head}\r\n\r\n".encode(), content, b"\r\n"]

    def headers(self) -> dict[str, str]:
        sizes = [len(part) if isinstance(part, bytes) else part[1] for part in self._parts]
        return {
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
            "Content-Length": str(sum(sizes) + len(self._end)),
        }

    def chunks(self, progress: Callable[[int], object]) -> Iterator[bytes]:
        for part in self._parts:
            if isinstance(part, bytes):
                yield part
                continue
            path, left = part
            with path.open("rb") as file:
                while left >= 0 and (chunk := file.read(2**20)):
                    left -= len(chunk)
                    if left >= 0:
                        yield chunk
                        progress(len(chunk))
            if left:
                raise BatchlineError("it changed while it was being sent", path.name)
        yield self._end
