"""Every kind of traffic at once, with known answers. A call that is made again has failed."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp
import orjson

from benchmarks import BenchmarkFailed
from benchmarks.proof import known, pipeline
from benchmarks.proof.callers import Callers
from benchmarks.proof.model import answer
from tests.support.generation import repeated

GENERATOR = "letters"
# At 10 ms a token or more, a stream lasts for over a second and a half.
_TOKENS = 150
_JOB_ROWS = 3000
_SIZES = (1, 1, 2, 1, 5, 1, 20)
_PATIENCE_SECONDS = 60


@dataclass
class Tally:
    """What one kind of caller has met. `wrong` counts items lost, doubled or crossed."""

    requests: int = 0
    items: int = 0
    wrong: int = 0
    slowest: float = 0
    failures: Counter[str] = field(default_factory=Counter)
    # Requests that have not ended.
    open: int = 0


class Load:
    """Closed loops of callers, which end with their last requests once `stopping` is set."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.tallies: dict[str, Tally] = {}
        self.stopping = False
        self._http, self._url = http, url
        self._numbers = known.numbered(itertools.cycle(_SIZES), 10**8)
        self._job_numbers = known.numbered(itertools.repeat(_JOB_ROWS), 10**8, skip=10**8)
        self._job_share = 0.0

    async def run(self) -> None:
        await asyncio.gather(
            self._items("live calls", 8, known.NAME, Callers.predict),
            self._items("stored requests", 4, known.NAME, Callers.request),
            self._items("live calls to a pipeline", 4, pipeline.NAME, Callers.predict),
            self._items("stored requests to a pipeline", 4, pipeline.NAME, Callers.request),
            self._repeat("streams", 4, self._stream),
            self._repeat("jobs", 1, self._job),
        )

    async def busy(self) -> None:
        """Return once every kind of request is open, and a job has far to go."""
        until = time.monotonic() + _PATIENCE_SECONDS
        while not (0 < self._job_share < 0.7 and all(t.open for t in self.tallies.values())):
            if time.monotonic() > until:
                raise BenchmarkFailed(f"the load came to a halt: {self.tallies}")
            await asyncio.sleep(0.02)

    async def _repeat(self, kind: str, count: int, send: Callable[[Tally], Awaitable[int]]) -> None:
        tally = self.tallies[kind] = Tally()

        async def call() -> None:
            while not self.stopping:
                began = time.monotonic()
                tally.open += 1
                try:
                    items = await send(tally)
                    tally.items += items
                except aiohttp.ClientResponseError as error:
                    tally.failures[str(error.status)] += 1
                except (aiohttp.ClientError, TimeoutError) as error:
                    tally.failures[type(error).__name__] += 1
                tally.open -= 1
                tally.requests += 1
                tally.slowest = max(tally.slowest, time.monotonic() - began)

        await asyncio.gather(*(call() for _ in range(count)))

    async def _items(
        self, kind: str, count: int, model: str, how: Callable[[Callers, range], Awaitable[object]]
    ) -> None:
        async def send(tally: Tally) -> int:
            callers, items = Callers(self._http, [self._url], lambda _: model), next(self._numbers)
            await how(callers, items)
            ledger = callers.ledger
            tally.wrong += len(ledger.lost.keys() | ledger.doubled | ledger.crossed)
            tally.failures += callers.retries + Counter(set(ledger.lost.values()))
            return len(items)

        await self._repeat(kind, count, send)

    async def _stream(self, tally: Tally) -> int:
        prompt = f"slow {next(self._numbers).start} "
        body = {
            "items": [{"inputs": {"prompt": prompt}}],
            "parameters": {"max_new_tokens": _TOKENS},
        }
        content = await self._call("POST", f"models/{GENERATOR}/stream", json=body)
        lines = content.splitlines()
        *tokens, last = [orjson.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        if last.get("status") != "done":
            tally.failures["a stream ended early"] += 1
        tally.wrong += "".join(token["text"] for token in tokens) != repeated(prompt, _TOKENS)
        return 1

    async def _job(self, tally: Tally) -> int:
        rows, call = next(self._job_numbers), partial(self._call, "GET")
        form = aiohttp.MultipartWriter("form-data")
        form.append(known.NAME).set_content_disposition("form-data", name="model")
        part = form.append("\n".join(["x", *map(str, rows)]).encode())
        part.set_content_disposition("form-data", name="file", filename="rows.csv")
        headers = {"Content-Type": form.content_type}
        job = orjson.loads(await self._call("POST", "jobs", data=form, headers=headers))
        while job["status"] in ("pending", "running"):
            await asyncio.sleep(0.1)
            job = orjson.loads(await call(f"jobs/{job['id']}"))
            self._job_share = job["done_rows"] / len(rows)
        lines = (await call(f"jobs/{job['id']}/output")).splitlines()
        found = [orjson.loads(line).get("outputs", {}).get("y") for line in lines]
        tally.wrong += sum(a != b for a, b in itertools.zip_longest(found, map(answer, rows)))
        return len(rows)

    async def _call(self, method: str, path: str, **options: Any) -> bytes:
        url = f"{self._url}/api/v1/{path}"
        async with self._http.request(method, url, raise_for_status=True, **options) as response:
            return await response.read()
