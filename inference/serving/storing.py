"""Builds a stored request's record, and recognises its caller's retries."""

import hashlib
from typing import NamedTuple

from django.conf import settings

from batchline.store.queue import messages
from batchline.store.queue.submissions import StorageRecord
from batchline.store.results.stored_requests import REUSED_KEY, StoredHeader
from inference.serving.auth import current_caller
from inference.serving.context import serving_context


class StoreRequest(NamedTuple):
    """Asks `submit` to store a request, so that its caller can fetch the results later.

    One caller's requests with the same idempotency key and the same content are one request.
    """

    idempotency_key: str = ""
    content: tuple[bytes, ...] = ()

    async def earlier_id(self, token: str, ref: str) -> str | None:
        """Return the id of the stored request that this one repeats, or None.

        It holds even if `ref` now names another version. Raise if the idempotency key was used
        before with other content.
        """
        if not self.idempotency_key:
            return None
        caller = await current_caller(token)
        found = await serving_context().requests.find(self._name(caller.id))
        if not found:
            return None
        if found[1] != self._digest(ref):
            raise REUSED_KEY.bare()
        # The first attempt's sync may have failed, or still be running.
        await serving_context().commit(found[0])
        return found[0]

    def record(
        self, key: str, ref: str, header: StoredHeader, callback_url: str, logged: bool
    ) -> StorageRecord:
        """Return what Redis keeps beside the request's items. `key` is the API key's id."""
        keep_ms = settings.BATCHLINE_RESULT_TTL_SECONDS * 1000
        name, digest = (self._name(key), self._digest(ref)) if self.idempotency_key else ("", "")
        return StorageRecord(messages.encode(header), keep_ms, name, digest, callback_url, logged)

    def _name(self, key: str) -> str:
        return f"{key}:{hashlib.sha256(self.idempotency_key.encode()).hexdigest()[:32]}"

    def _digest(self, ref: str) -> str:
        digest = hashlib.sha256(ref.encode())
        for piece in self.content:
            digest.update(hashlib.sha256(piece).digest())
        return digest.hexdigest()
