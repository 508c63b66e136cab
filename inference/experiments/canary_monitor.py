"""Counts how a canary's requests end, and rolls the canary back if it breaks its policy."""

import asyncio
from contextlib import closing, suppress

from django.db import connection

from batchline.core.data.items import Items
from batchline.core.errors import DeadlineExceeded, NotFound, Overloaded
from batchline.core.releases.policies import Canary, Tally, why_failed
from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.experiment_counts import add_tally
from inference.serving.context import serving_context
from inference.serving.dispatch_request import DispatchRequest
from registry.redis_client import shared_redis
from registry.releases.challengers import dismiss

# A pipeline gives `no_output` by its design, to an item that none of its branches is for.
NOT_ITS_FAULT = frozenset({"invalid_input", "cancelled", "no_output"})
# Stored requests whose results one process awaits at a time. Any others go uncounted.
_MAX_FOLLOWED = 16


class CanaryMonitor:
    """Tallies one canary's requests in one process. The verdict uses all processes' tallies."""

    def __init__(self, canary: Canary) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._canary = canary
        self._tally = Tally()

    @property
    def idle(self) -> bool:
        return not (self.tasks or self._tally.requests)

    def note(self, request: DispatchRequest, error: BaseException | None, seconds: float) -> None:
        """Count a request that the canary was given. `error` is what `dispatch` raised, if
        anything.
        """
        valid = request.items.count - len(request.items.errors)
        if not valid:
            return
        if isinstance(error, Exception):
            # Any other refusal would have met the champion too.
            if isinstance(error, Overloaded):
                self._count(valid, valid)
        elif not request.record:
            self._count_results(request.results, request.timeout_ms, seconds)
        elif not error and len(self.tasks) < _MAX_FOLLOWED:
            task = asyncio.create_task(self._follow(request.id, request.key, request.timeout_ms))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def report(self) -> None:
        """Add the tally to the totals in Redis, and roll the canary back if they fail it."""
        tally, self._tally = self._tally, Tally()
        if tally.requests:
            await asyncio.to_thread(self._decide, tally)

    def _decide(self, tally: Tally) -> None:
        uid, _, policy = self._canary
        if reason := why_failed(add_tally(shared_redis(), uid, tally, policy.min_requests), policy):
            with closing(connection):
                dismiss(uid, reason)

    async def _follow(self, request_id: str, owner: str, timeout_ms: int) -> None:
        """Wait for a stored request, and count its errors. Nobody waits, so its time is ignored."""
        with suppress(NotFound, *REDIS_ERRORS):
            await serving_context().requests.wait(request_id, owner, timeout_ms / 1000)
            _, results = await serving_context().requests.read(request_id)
            self._count_results(results, timeout_ms)

    def _count_results(self, results: Items, timeout_ms: int, seconds: float = 0) -> None:
        limit_ms = self._canary.policy.max_p95_ms
        # A caller who allows less time than the canary is allowed has only itself to blame.
        hurried = limit_ms is not None and timeout_ms < limit_ms
        errors = sum(
            error.code not in NOT_ITS_FAULT
            and not (hurried and isinstance(error, DeadlineExceeded))
            for error in results.errors.values()
        )
        items = errors + sum(map(len, results.blocks))
        # A caller who gave up after the limit has shown the canary to be slow all the same.
        slow = limit_ms is not None and seconds * 1000 > limit_ms
        if items or slow:
            self._count(items, errors, slow)

    def _count(self, items: int, errors: int, slow: bool = False) -> None:
        self._tally.requests += 1
        self._tally.items += items
        self._tally.errors += errors
        self._tally.slow += slow
