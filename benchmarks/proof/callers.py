"""Callers of the native API that retry as a careful client does, and keep a ledger."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from random import choice
from typing import Any, TypeVar

import aiohttp
import orjson

from benchmarks import BenchmarkFailed
from benchmarks.proof.known import NAME
from benchmarks.proof.ledger import Ledger

T = TypeVar("T")
Reply = dict[str, Any]

# Above the default deadline of `predict`, so a call that outlasts it has hung.
_CALL_SECONDS = 60
_PATIENCE_SECONDS = 120
_RETRY_SECONDS = 0.2


@asynccontextmanager
async def session(key: str) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=_CALL_SECONDS),
    ) as opened:
        yield opened


def body(items: range, **fields: object) -> bytes:
    return orjson.dumps({"items": [{"id": str(x), "inputs": {"x": x}} for x in items], **fields})


async def share(work: Iterable[T], callers: int, do: Callable[[T], Awaitable[object]]) -> None:
    """A closed loop: each caller takes the next piece of work when it has done its last."""

    async def call(pieces: Iterator[T]) -> None:
        for piece in pieces:
            await do(piece)

    pieces = iter(work)
    await asyncio.gather(*(call(pieces) for _ in range(callers)))


class Callers:
    """Each call goes to any of `urls`. `retries` counts the calls made again, by cause."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        urls: Sequence[str],
        model_for: Callable[[range], str] = lambda _: NAME,
    ) -> None:
        self._model_for = model_for
        self.ledger = Ledger()
        self.retries: Counter[str] = Counter()
        self.waiting_items = 0
        # The processes that have run a batch, by id, each with when its latest known batch ended.
        self.runners: dict[int, float] = {}
        self._http, self._urls = http, urls

    async def predict(self, items: range) -> None:
        self.ledger.send(items)
        path = f"models/{self._model_for(items)}/predict"
        if reply := await self._call(items, "POST", path, data=body(items)):
            self._read(items, reply)

    async def submit(self, items: range) -> str | None:
        """The request's id. Submitting the same items again must give the same one."""
        headers = {"Idempotency-Key": f"items-{items.start}"}
        path = f"models/{self._model_for(items)}/requests"
        reply = await self._call(items, "POST", path, data=body(items), headers=headers)
        if reply is None:
            return None
        self.ledger.accept(items, reply["id"])
        return str(reply["id"])

    async def fetch(self, items: range, request_id: str) -> None:
        """Poll until the request is done, recording the partial replies too."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while reply := await self._call(items, "GET", f"requests/{request_id}?wait=1"):
            self._read(items, reply)
            if reply["status"] == "done" or time.monotonic() > deadline:
                return

    async def request(self, items: range) -> str | None:
        """Submit, then fetch."""
        self.ledger.send(items)
        if request_id := await self.submit(items):
            await self.fetch(items, request_id)
        return request_id

    def busy_runners(self) -> set[int]:
        """Return the processes that ended a batch within half a second of the latest one."""
        latest = max(self.runners.values(), default=0)
        return {pid for pid, ended in self.runners.items() if ended > latest - 0.5}

    def check(self) -> None:
        """For runs without faults, in which nothing may go wrong."""
        if not self.ledger.clean or self.retries:
            raise BenchmarkFailed(f"{self.ledger}; calls retried: {dict(self.retries)}")

    def _read(self, items: range, reply: Reply) -> None:
        self.ledger.read(items, reply["results"])
        for pid, ended in (r["outputs"]["run"] for r in reply["results"] if "outputs" in r):
            self.runners[pid] = max(ended / 1e9, self.runners.get(pid, 0))

    async def _call(self, items: range, method: str, path: str, **options: Any) -> Reply | None:
        """Only a 503 or a broken connection is tried again. Any other failure loses the items."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            url = f"{choice(self._urls)}/api/v1/{path}"
            self.waiting_items += len(items)
            try:
                async with self._http.request(method, url, **options) as response:
                    status, content = response.status, await response.read()
            except TimeoutError:
                self.ledger.fail(items, f"{method} hung")
                return None
            except aiohttp.ClientConnectorError:
                self.retries["connection refused"] += 1
            except aiohttp.ClientError:
                self.retries["connection broken"] += 1
            else:
                if status == 202 or b'"results"' in content:
                    reply: Reply = orjson.loads(content)
                    return reply
                if status != 503:
                    self.ledger.fail(items, f"{method} answered {status}")
                    return None
                self.retries["503"] += 1
            finally:
                self.waiting_items -= len(items)
            await asyncio.sleep(_RETRY_SECONDS)
        raise BenchmarkFailed(f"{method} {path} was refused for {_PATIENCE_SECONDS} s")
