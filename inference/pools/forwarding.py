"""Forwards the items that wait in one Redis for a version whose pool now has another."""

from batchline.core.data.items import Items
from batchline.core.names import Ref
from batchline.store.queue.consumer import ClaimedEntry
from batchline.store.queue.pipeline_consumer import MOVED_POOL, Pending
from batchline.store.queue.settlements import Work
from inference.pipelines.run import Deliver
from inference.pipelines.stored import StoredPipelineDriver, ms_left
from inference.pools.router import MOVED
from inference.serving.context import ServingContext
from inference.serving.dispatch_request import FORWARDED, DispatchRequest
from registry.versions.resolve import resolve


class Forwarder(StoredPipelineDriver):
    """Drives a moved version's stored requests as if each were a pipeline of one step.

    A request stays where it was stored, so its id, callback and idempotency key hold, and its entry
    is dropped only with its results. Whoever waits for other items is told to send them again.
    """

    pool = MOVED_POOL
    subject = "the request"

    async def _drive(self, queue: str, entry: ClaimedEntry, pending: list[Pending]) -> None:
        for work in entry.work if entry.state.reply else ():
            self._settlement(queue).fail(work, work.block.indexes, MOVED)
        await super()._drive(queue, entry, pending)

    async def _request(
        self, work: Work, pending: Pending, items: Items, deliver: Deliver
    ) -> DispatchRequest:
        registry_cache = self._context.registry_cache
        ref = Ref(pending.header.model, pending.header.version)
        version = await self._read_registry(resolve, ref)

        async def renew(request: DispatchRequest) -> None:
            request.version = await registry_cache.get(resolve, ref)

        return DispatchRequest(
            FORWARDED,
            version,
            items,
            pending.owner,
            ms_left(work),
            work.outputs,
            deliver=deliver,
            retries=True,
            renew=renew,
        )


def start_forwarders(context: ServingContext) -> None:
    """Start a forwarder for each Redis, if there are several. They stop with the context."""
    for link in context.links if context.router else ():
        context.keep_running(Forwarder(context, link).run())
