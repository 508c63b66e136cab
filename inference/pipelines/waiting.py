"""A pipeline's request whose caller waits. It lives in this process alone, as the caller does."""

import asyncio
import time

from batchline.core.data.items import Block, Items
from batchline.core.pipelines.plan import Plan
from batchline.store.queue.submissions import Submission
from inference.pipelines.run import Run, RunContext
from inference.pipelines.trace import Trace
from inference.serving.cancellation import HUNG_UP, LINGER_SECONDS, DisconnectWaiter
from registry.auth.keys import Caller

# Runs go on after their answer while steps off the output's path do, and the loop holds no task.
_running: set[asyncio.Task[None]] = set()


def start_trace(plan: Plan, caller: Caller) -> Trace:
    """A trace shows what each step gives, so the key must be one that could call them all."""
    for _, version in plan.walk():
        caller.check_model(version.model)
    return Trace(plan.steps, time.monotonic())


async def answer(
    plan: Plan,
    request: Submission,
    disconnected: DisconnectWaiter | None = None,
    trace: Trace | None = None,
) -> bool:
    """Fill in the request's results. False if no queue has vouched for its epoch."""
    run_context = RunContext(
        request.key, request.deadline, "live", request.rate, request.epoch, trace
    )

    def deliver(results: Items) -> None:
        for block in results.blocks:
            names = request.outputs or block.tensors
            tensors = {name: block.tensors[name] for name in names if name in block.tensors}
            request.results.blocks.append(Block(block.indexes, tensors))
            request.open.difference_update(block.indexes)
        request.results.errors.update(results.errors)
        request.open.difference_update(results.errors)
        # A trace waits for the steps off the output's path too.
        if not request.open and not trace:
            request.finish()

    async def drive() -> None:
        try:
            await Run(plan, run_context, deliver).run(request.items.blocks)
        except Exception as error:
            request.finish(error)
        request.finish()

    async def watch(disconnected: DisconnectWaiter) -> None:
        await disconnected()
        driver.cancel()
        request.results.errors.update(dict.fromkeys(request.open, HUNG_UP))
        request.finish()

    driver = asyncio.create_task(drive())
    _running.add(driver)
    driver.add_done_callback(_running.discard)
    watchers: list[asyncio.Task[None]] = []
    timer = disconnected and asyncio.get_running_loop().call_later(
        LINGER_SECONDS, lambda: watchers.append(asyncio.create_task(watch(disconnected)))
    )
    try:
        await request.done
    finally:
        for helper in filter(None, (timer, *watchers)):
            helper.cancel()
        if request.open:
            driver.cancel()
    return run_context.epoch is None
