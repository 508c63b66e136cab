"""Implements the `Registry` interface through a server's management API."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from batchline.client.blocking import finish_each
from batchline.client.connection import Connection
from batchline.client.interfaces import (
    CollectOptions,
    Data,
    KeyLimits,
    KeyOptions,
    ModelEdit,
    MoveOptions,
    Registry,
    RollbackOptions,
    RotationOptions,
    VersionEdit,
)
from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest, BatchlineError, Forbidden, NotFound, encodable
from batchline.core.metadata import Registration, TagFilter, plain_tags, tag_conditions
from batchline.core.names import check_name, parse_ref

if TYPE_CHECKING:
    # Python 3.10 lacks it.
    from typing import Unpack


class RemoteRegistry(Registry):
    """Manages the registry of a server over HTTP, with the permissions of one API key."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._call = connection.call

    def models(self, tags: TagFilter = ()) -> list[Data]:
        return self._all("models", tag=tag_conditions(tags))

    def model(self, name: str) -> Data:
        return dict(self._call("GET", _model(name)))

    def create_model(self, name: str, team: str = "") -> Data:
        return self._send("POST", "models", {"name": name} | ({"team": team} if team else {}))

    def edit_model(self, name: str, **changes: Unpack[ModelEdit]) -> Data:
        tags = {"tags": plain_tags(changes["tags"])} if "tags" in changes else {}
        return self._send("PATCH", _model(name), {**changes, **tags})

    def name_changes(self, name: str) -> list[Data]:
        return self._all(f"{_model(name)}/name-changes")

    def team_changes(self, name: str) -> list[Data]:
        return self._all(f"{_model(name)}/team-changes")

    def delete_model(self, name: str) -> None:
        self._call("DELETE", _model(name))

    def import_records(self, name: str) -> dict[str, Data]:
        return {row["name"]: row["record"] for row in self._all(f"{_model(name)}/import-records")}

    def set_import_record(self, name: str, key: str, record: Data) -> None:
        self._send("PUT", f"{_model(name)}/import-records/{key}", {"record": record})

    def add_version(
        self,
        name: str,
        folder: Path,
        config: VersionConfig,
        *,
        origin: str,
        trust_code: bool,
        progress: Callable[[int], object],
        registration: Registration,
    ) -> Data:
        # Learn that the key is wrong before sending gigabytes, not after.
        with suppress(NotFound):
            self._call("GET", _model(name))
        form = _MultipartBody()
        form.add("config", msgspec.json.encode(config))
        form.add("origin", origin.encode(errors="replace"))
        form.add("trust_code", b"true" if trust_code else b"false")
        for field, value in to_data(registration).items():
            form.add(
                field, value.encode() if isinstance(value, str) else msgspec.json.encode(value)
            )
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            form.add("path", file.relative_to(folder).as_posix().encode(errors="replace"))
            form.add("file", file)
        route = f"{_model(name)}/versions"
        body, headers = form.chunks(progress), form.headers()
        return dict(self._call("POST", route, no_timeout=True, content=body, headers=headers))

    def versions(self, name: str, tags: TagFilter = ()) -> list[Data]:
        return self._all(f"{_model(name)}/versions", tag=tag_conditions(tags))

    def version(self, name: str, number: int) -> Data:
        return dict(self._call("GET", f"{_model(name)}/versions/{number}"))

    def read_file(self, name: str, number: int, path: str) -> Generator[bytes, None, None]:
        route = f"{_model(name)}/versions/{number}/file"
        return finish_each(self.connection.chunks("GET", route, params={"path": path}))

    def sample(self, name: str, number: int) -> Data:
        return dict(self._call("GET", f"{_model(name)}/versions/{number}/sample"))

    def lineage(self, name: str, number: int) -> Data:
        return dict(self._call("GET", f"{_model(name)}/versions/{number}/lineage"))

    def logs(self, name: str, target: str | int, after: str = "", limit: int | None = None) -> Data:
        route = f"{_model(name)}/versions/{parse_ref(f'{name}@{target}').target}/logs"
        query = ({"after": after} if after else {}) | ({} if limit is None else {"limit": limit})
        return dict(self._call("GET", route, params=query))

    def edit_version(self, name: str, number: int, **changes: Unpack[VersionEdit]) -> Data:
        return self._send("PATCH", f"{_model(name)}/versions/{number}", changes)

    def delete_version(self, name: str, number: int) -> None:
        self._call("DELETE", f"{_model(name)}/versions/{number}")

    def start_optimization(
        self,
        name: str,
        number: int,
        data: Path | None,
        allow_loss: bool,
        options: Mapping[str, str],
    ) -> Data:
        fields = {"version": str(number), "allow_loss": str(int(allow_loss)), **options}
        route = f"{_model(name)}/optimizations"
        # Learn that the key or the version is wrong before sending the data, not after.
        self.version(name, number)
        with data.open("rb") if data else nullcontext() as file:
            parts: dict[str, Any] = {key: (None, encodable(text)) for key, text in fields.items()}
            parts |= {"data": (encodable(data.name), file)} if data else {}
            return dict(self._call("POST", route, no_timeout=True, files=parts))

    def optimization(self, name: str, optimization: int) -> Data:
        return dict(self._call("GET", f"{_model(name)}/optimizations/{optimization}"))

    def cancel_optimization(self, name: str, optimization: int) -> Data:
        return dict(self._call("POST", f"{_model(name)}/optimizations/{optimization}/cancel"))

    def collect(self, **options: Unpack[CollectOptions]) -> Data:
        return self._send("POST", "artifacts/collect", options, no_timeout=True)

    def aliases(self, name: str, at: datetime | None = None) -> list[Data]:
        return self._all(f"{_model(name)}/aliases", at=at and at.isoformat())

    def moves(
        self, name: str, alias: str = "", status: str = "", deleted: bool = False
    ) -> list[Data]:
        return self._all(f"{_model(name)}/moves", alias=alias, status=status, deleted=deleted)

    def set_alias(self, name: str, alias: str, number: int, **options: Unpack[MoveOptions]) -> Data:
        return self._send(
            "PUT", _alias(name, alias), {"version": number, **options}, no_timeout=True
        )

    def roll_back(self, name: str, alias: str, **options: Unpack[RollbackOptions]) -> Data:
        return self._send("POST", f"{_alias(name, alias)}/rollback", options, no_timeout=True)

    def consequences(
        self, name: str, alias: str, action: str, version: int | None = None
    ) -> list[str]:
        query = {"action": action} | ({"version": str(version)} if version else {})
        reply = self._call("GET", f"{_alias(name, alias)}/consequences", params=query)
        return list(reply["consequences"])

    def remove_alias(self, name: str, alias: str, reason: str = "") -> None:
        self._call("DELETE", _alias(name, alias), params={"reason": reason})

    def protect(self, name: str, alias: str, reason: str = "") -> Data:
        return self._send("POST", f"{_alias(name, alias)}/protect", {"reason": reason})

    def pin_steps(self, name: str, alias: str, reason: str = "") -> Data:
        return self._send("POST", f"{_alias(name, alias)}/pin", {"reason": reason})

    def unprotect(self, name: str, alias: str, reason: str = "") -> Data:
        return self._send("POST", f"{_alias(name, alias)}/unprotect", {"reason": reason})

    def requirements(self, name: str, alias: str = "") -> list[Data]:
        return self._all(f"{_model(name)}/requirements", alias=alias)

    def add_requirement(self, name: str, alias: str, **fields: Any) -> Data:
        return self._send("POST", f"{_model(name)}/requirements", {"alias": alias, **fields})

    def remove_requirement(self, name: str, requirement: int, reason: str = "") -> Data:
        route = f"{_model(name)}/requirements/{requirement}"
        return dict(self._call("DELETE", route, params={"reason": reason}))

    def decide(self, name: str, move: int, verdict: str, comment: str = "") -> Data:
        route = f"{_model(name)}/moves/{move}/{verdict}"
        return self._send("POST", route, {"comment": comment}, no_timeout=True)

    def challenger(self, name: str, alias: str, kind: str) -> Data:
        return dict(self._call("GET", f"{_alias(name, alias)}/{kind}"))

    def set_challenger(self, name: str, alias: str, kind: str, **fields: Any) -> Data:
        return dict(
            self._call("PUT", f"{_alias(name, alias)}/{kind}", no_timeout=True, json=fields)
        )

    def stop_challenger(self, name: str, alias: str, kind: str, reason: str) -> None:
        self._call("DELETE", f"{_alias(name, alias)}/{kind}", params={"reason": reason})

    def comparison(self, name: str, champion: str, challenger: str) -> Data:
        return dict(self._call("GET", _comparison(name, champion, challenger)))

    def forget_comparison(self, name: str, champion: str, challenger: str) -> None:
        self._call("DELETE", _comparison(name, champion, challenger))

    def teams(self) -> list[Data]:
        return self._all("teams")

    def create_team(self, name: str) -> Data:
        return self._send("POST", "teams", {"name": name})

    def edit_team(
        self, name: str, add_members: Sequence[str] = (), remove_members: Sequence[str] = ()
    ) -> Data:
        changes = {"add_members": add_members, "remove_members": remove_members}
        return self._send("PATCH", _team(name), changes)

    def delete_team(self, name: str) -> None:
        self._call("DELETE", _team(name))

    def keys(self, revoked: bool = False) -> list[Data]:
        return self._all("keys", revoked=revoked)

    def create_key(self, name: str, **options: Unpack[KeyOptions]) -> Data:
        if "owner" in options:
            raise Forbidden("a key made by a key has its owner; name another on the server itself")
        return self._send("POST", "keys", {"name": name, **options})

    def edit_key(self, name: str, **changes: Unpack[KeyLimits]) -> Data:
        return self._send("PATCH", _key(name), changes)

    def rotate_key(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        return self._send("POST", f"{_key(name)}/rotate", options)

    def revoke_key(self, name: str) -> None:
        self._call("DELETE", _key(name))

    def webhooks(self) -> list[Data]:
        return self._all("webhooks")

    def add_webhook(self, name: str, url: str, models: Sequence[str] = ()) -> Data:
        return self._send("POST", "webhooks", {"name": name, "url": url, "models": models})

    def rotate_webhook(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        return self._send("POST", f"webhooks/{check_name(name, 'webhook')}/rotate", options)

    def remove_webhook(self, name: str) -> None:
        self._call("DELETE", f"webhooks/{check_name(name, 'webhook')}")

    def _send(
        self, method: str, route: str, body: Mapping[str, Any], no_timeout: bool = False
    ) -> Data:
        try:
            content = msgspec.json.encode(body)
        except UnicodeError:
            raise BadRequest("an argument is not valid text") from None
        headers = {"Content-Type": "application/json"}
        return dict(
            self._call(method, route, no_timeout=no_timeout, content=content, headers=headers)
        )

    def _all(self, route: str, **filters: Any) -> list[Data]:
        """Return the rows of every page of a list."""
        query = {name: value for name, value in filters.items() if value} | {"limit": 1000}
        rows: list[Data] = []
        while True:
            page = self._call("GET", route, params=query | {"offset": len(rows)})
            rows += page["results"]
            if not page["next"]:
                return rows


def _team(name: str) -> str:
    return f"teams/{quote(name, safe='', errors='replace')}"


def _key(name: str) -> str:
    return f"keys/{quote(name, safe='', errors='replace')}"


def _comparison(name: str, champion: str, challenger: str) -> str:
    old, new = (parse_ref(f"{name}@{target}").target for target in (champion, challenger))
    return f"{_model(name)}/comparisons/{old}/{new}"


def _model(name: str) -> str:
    return f"models/{check_name(name, 'model')}"


def _alias(name: str, alias: str) -> str:
    return f"{_model(name)}/aliases/{check_name(alias, 'alias')}"


class _MultipartBody:
    """A multipart body of known length. Unlike httpx's, it keeps one file open at a time."""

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
