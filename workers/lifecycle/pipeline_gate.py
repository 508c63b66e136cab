"""Tries a pipeline before it is released: loads its steps, and runs its examples through them."""

import time
from collections.abc import Iterable

from batchline.core.errors import Conflict
from batchline.core.versions import Version
from registry.redis_client import workers_of
from registry.versions.pipelines import plan_of
from registry.versions.pools import may_sleep, why_unserved
from workers.lifecycle.examples import check_examples
from workers.lifecycle.gate_runner import GateRunner
from workers.lifecycle.model_cache import ModelCache


def wait_until_awake(pools: Iterable[str]) -> None:
    """Wait for a worker in each of these pools that scales to zero, until that worker is overdue.

    The pending version or move is in their backlogs, so their autoscalers start one.
    """
    for pool in pools:
        while may_sleep(pool) and not any(worker.takes_work for worker in workers_of([pool])):
            time.sleep(0.5)


def try_pipeline(version: Version, model_cache: ModelCache) -> None:
    """Load this pool's steps and run the examples. Raise `BatchlineError` with what failed.

    A step in another pool is loaded there when an example reaches it.
    """
    plan = plan_of(version)
    wait_until_awake({step.config.pool for _, step in plan.walk() if not step.inspection.graph})
    for path, step in plan.walk():
        if step.inspection.graph:
            continue
        if step.config.pool == version.config.pool:
            model_cache.load(step.uid).result()
        elif reason := why_unserved(step.config.pool):
            raise Conflict(reason, f"step {path} ({step})")
    check_examples(GateRunner(version, plan), version.config.examples)
