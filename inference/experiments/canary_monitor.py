"""Counts how requests end on each side of a canary, and rolls it back if it breaks its policy."""

import asyncio
from collections import Counter
from contextlib import closing, suppress

from django.db import connection

from batchline.core.data.items import Items
from batchline.core.errors import BatchlineError, DeadlineExceeded, NotFound, Overloaded
from batchline.core.releases.comparison import latency_step
from batchline.core.releases.policies import Canary, Tally, why_failed
from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.experiment_counts import Arm, ArmCounts, add_arms, add_tally
from inference.serving.context import serving_context
from inference.serving.dispatch_request import DispatchRequest
from registry.redis_client import shared_redis
from registry.releases.challengers import dismiss

# A pipeline gives `no_output` by its design, to an item that none of its branches is for.
NOT_ITS_FAULT = frozenset({"invalid_input", "cancelled", "no_output"})
# Refusals that either arm would have met.
_NOT_THE_VERSIONS = frozenset({"rate_limited", "unavailable", "conflict"})
# Stored requests of one arm whose results a process awaits at a time. Any others go uncounted.
_MAX_FOLLOWED = 16


class CanaryMonitor:
    """Tallies one canary's requests in one process. The verdict uses all processes' tallies.

    For people, it also counts both arms alike: the canary's requests and the champion's.
    """

    def __init__(self, canary: Canary) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._canary = canary
        self._tally = Tally()
        self._arms = _no_counts()
        self._followed: Counter[Arm] = Counter()

    @property
    def idle(self) -> bool:
        return not (self.tasks or self._tally.requests or any(self._arms.values()))

    def note(
        self, arm: Arm, request: DispatchRequest, error: BaseException | None, seconds: float
    ) -> None:
        """Count a request that an arm was given. `error` is what `dispatch` raised, if anything."""
        valid, requests = request.items.count - len(request.items.errors), len(request.ids) or 1
        if isinstance(error, Exception):
            # Coalesced requests are tried again one by one on this arm, and are counted then.
            if request.ids:
                return
            self.refused(arm, error)
            # Any other refusal would have met the champion too.
            if arm == "canary" and isinstance(error, Overloaded):
                self._count(1, valid, valid)
            return
        if not (valid and request.id):
            if request.items.errors and not error:
                self.refused(arm, next(iter(request.items.errors.values())))
            return
        self._arms[arm]["requests", ""] += requests
        if not request.record:
            self._arms[arm]["ms", latency_step(seconds)] += requests
            self._count_results(arm, request.results, request.timeout_ms, seconds, requests)
        elif not error and self._followed[arm] < _MAX_FOLLOWED:
            self._followed[arm] += 1
            task = asyncio.create_task(
                self._follow(arm, request.id, request.key, request.timeout_ms)
            )
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    def refused(self, arm: Arm, error: Exception) -> None:
        """Count a request of which the arm ran nothing, unless the version played no part."""
        if isinstance(error, BatchlineError) and error.code not in _NOT_THE_VERSIONS:
            self._arms[arm]["requests", ""] += 1
            self._arms[arm]["refused", error.code] += 1

    async def report(self) -> None:
        """Add the counts to the totals in Redis, and roll the canary back if they fail it."""
        tally, arms, self._tally, self._arms = self._tally, self._arms, Tally(), _no_counts()
        if tally.requests or any(arms.values()):
            await asyncio.to_thread(self._decide, tally, arms)

    def _decide(self, tally: Tally, arms: ArmCounts) -> None:
        uid, _, policy = self._canary
        add_arms(shared_redis(), uid, arms)
        if not tally.requests:
            return
        if reason := why_failed(add_tally(shared_redis(), uid, tally, policy.min_requests), policy):
            with closing(connection):
                dismiss(uid, reason)

    async def _follow(self, arm: Arm, request_id: str, owner: str, timeout_ms: int) -> None:
        """Wait for a stored request, and count its errors. Nobody waits, so its time is ignored."""
        try:
            with suppress(NotFound, *REDIS_ERRORS):
                requests = serving_context().requests
                _, results = await requests.wait(request_id, owner, timeout_ms / 1000)
                self._count_results(arm, results, timeout_ms)
        finally:
            self._followed[arm] -= 1

    def _count_results(
        self, arm: Arm, results: Items, timeout_ms: int, seconds: float = 0, requests: int = 1
    ) -> None:
        counts, answered = self._arms[arm], sum(map(len, results.blocks))
        counts["items", ""] += answered + len(results.errors)
        for error in results.errors.values():
            if error.code != "no_output":
                counts["errors", error.code] += 1
        if arm == "champion":
            return
        limit_ms = self._canary.policy.max_p95_ms
        # A caller who allows less time than the canary is allowed has only itself to blame.
        hurried = limit_ms is not None and timeout_ms < limit_ms
        errors = sum(
            error.code not in NOT_ITS_FAULT
            and not (hurried and isinstance(error, DeadlineExceeded))
            for error in results.errors.values()
        )
        items = errors + answered
        # A caller who gave up after the limit has shown the canary to be slow all the same.
        slow = limit_ms is not None and seconds * 1000 > limit_ms
        if items or slow:
            self._count(requests, items, errors, slow)

    def _count(self, requests: int, items: int, errors: int, slow: bool = False) -> None:
        self._tally.requests += requests
        self._tally.items += items
        self._tally.errors += errors
        self._tally.slow += slow * requests


def _no_counts() -> ArmCounts:
    return {"champion": Counter(), "canary": Counter()}
