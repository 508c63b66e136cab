"""One server and one key. Error replies become the exceptions that the server raised."""

import os
from typing import Any, Self

import httpx
import msgspec

from batchline.core.errors import BatchlineError, Unavailable, error_from_code


class _Problem(msgspec.Struct):
    code: str
    message: str


class _ErrorReply(msgspec.Struct):
    error: _Problem


class Connection:
    def __init__(self, url: str, key: str) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BatchlineError("expected an address such as http://host:8000", "BATCHLINE_URL")
        if not (key and key.isascii() and key.isprintable()):
            raise BatchlineError("expected one of that server's API keys", "BATCHLINE_API_KEY")
        self.url = address.copy_with(userinfo=b"")
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=httpx.Timeout(60, connect=10),
        )

    @classmethod
    def from_environment(cls) -> Self | None:
        """The server that BATCHLINE_URL and BATCHLINE_API_KEY name; None without the first."""
        url = os.environ.get("BATCHLINE_URL", "").strip()
        return cls(url, os.environ.get("BATCHLINE_API_KEY", "").strip()) if url else None

    def call(self, method: str, path: str, *, patient: bool = False, **request: Any) -> Any:
        """The JSON reply from `/api/v1/{path}`. A patient call waits as long as the server works.

        `request` goes to httpx.
        """
        if patient:
            request["timeout"] = httpx.Timeout(None, connect=10)
        try:
            reply = self._http.request(method, f"api/v1/{path}", **request)
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self.url}: {error}") from error
        try:
            if reply.is_success:
                return None if reply.status_code == 204 else msgspec.json.decode(reply.content)
            problem = msgspec.json.decode(reply.content, type=_ErrorReply).error
        except (msgspec.DecodeError, UnicodeError):
            status = f"{reply.status_code} {reply.reason_phrase}"
            target = f" to {reply.headers['location']}" if reply.has_redirect_location else ""
            message = f"{reply.url} answered {status}{target}, which is not a batchline reply"
            raise BatchlineError(message) from None
        raise error_from_code(problem.code, problem.message)
