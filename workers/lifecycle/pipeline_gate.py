"""A worker's part in releasing a pipeline: warm its steps, and run its examples through them."""

import time
from collections.abc import Sequence

from batchline.core.data.items import Block, Items
from batchline.core.errors import Conflict
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from inference.pipelines.run import Run, RunContext
from inference.serving.context import run_from_thread
from registry.versions.pipelines import plan_of
from registry.versions.pools import why_unserved
from workers.lifecycle.examples import EXAMPLES_KEY, check_examples
from workers.lifecycle.model_cache import ModelCache


def try_pipeline(version: Version, model_cache: ModelCache) -> None:
    """Raises BatchlineError with the reason. A step in another pool is warmed by the examples."""
    plan = plan_of(version)
    for path, step in plan.walk():
        if step.inspection.graph:
            continue
        if step.config.pool == version.config.pool:
            model_cache.load(step.uid).result()
        elif reason := why_unserved(step.config.pool):
            raise Conflict(reason, f"step {path} ({step})")
    check_examples(_PipelineRunner(plan), version.config.examples)


class _PipelineRunner:
    """As much of an executor as examples need. It runs in a thread, beside the engine."""

    def __init__(self, plan: Plan) -> None:
        self.version = plan.version
        self._plan = plan

    def run(self, blocks: Sequence[Block]) -> Items:
        return run_from_thread(self._run(blocks))

    async def _run(self, blocks: Sequence[Block]) -> Items:
        results = Items(sum(map(len, blocks)))

        def deliver(some: Items) -> None:
            results.blocks += some.blocks
            results.errors |= some.errors

        deadline = time.monotonic() + self.version.config.batching.run_timeout_ms / 1000
        await Run(self._plan, RunContext(EXAMPLES_KEY, deadline, "background"), deliver).run(blocks)
        return results
