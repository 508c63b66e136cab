"""A web process's one reader of replies."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import redis.asyncio

from batchline.core.errors import Unavailable
from batchline.store import keys, messages
from batchline.store.lines import AsyncLine
from batchline.store.scripts import PRESENCE
from batchline.store.submissions import Submission, quick_items

# Workers skip the items of a web process that has not been heard from for this long.
_PRESENCE_MS = 10_000


class Listener:
    def __init__(self, client: redis.asyncio.Redis) -> None:
        self.address = secrets.token_hex(8)
        self.waiting: dict[str, Submission] = {}
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._client = client
        self._line = AsyncLine(client)

    async def announce(self) -> bool:
        """Tell workers that this process is alive. False if Redis did not know it."""
        args = {"address": self.address, "lease": _PRESENCE_MS}
        return bool(await PRESENCE.run_async(self._client, args))

    async def read(self) -> None:
        """Hand out replies until Redis fails."""
        command = (b"BLMPOP", b"2", b"1", keys.replies(self.address), b"LEFT", b"COUNT", b"256")
        while True:
            (popped,) = await self._line.exchange(command)
            for message in popped[1] if popped else ():
                if message.startswith(b"!"):
                    for event in self._watchers.get(message[1:].decode(), ()):
                        event.set()
                    continue
                heard = messages.decode_outcomes(message)
                for outcome in heard.outcomes:
                    if submission := self.waiting.get(outcome.request):
                        quick_items[submission.version.uid, submission.lane] = heard.quick_items
                        submission.receive(outcome)
            # The callers are answered in the next turn, whose writes go out as it ends. Only then
            # is Redis asked for more.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    @contextmanager
    def watching(self, request_id: str) -> Iterator[asyncio.Event]:
        """An event that is set when a stored request that this process watches ends."""
        event = asyncio.Event()
        events = self._watchers.setdefault(request_id, set())
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._watchers[request_id]

    def fail_all(self, reason: str) -> None:
        """Replies may have been lost, so no caller can be left waiting for one."""
        for submission in self.waiting.values():
            submission.finish(Unavailable(reason))
        self.wake_watchers()

    def wake_watchers(self) -> None:
        for events in self._watchers.values():
            for event in events:
                event.set()
