"""Tries a pipeline before it is released: loads its steps, and runs its examples through them."""

from batchline.core.errors import Conflict
from batchline.core.versions import Version
from registry.versions.pipelines import plan_of
from registry.versions.pools import why_unserved
from workers.lifecycle.examples import check_examples
from workers.lifecycle.gate_runner import GateRunner
from workers.lifecycle.model_cache import ModelCache


def try_pipeline(version: Version, model_cache: ModelCache) -> None:
    """Load this pool's steps and run the examples. Raise `BatchlineError` with what failed.

    A step in another pool is loaded there when an example reaches it.
    """
    plan = plan_of(version)
    for path, step in plan.walk():
        if step.inspection.graph:
            continue
        if step.config.pool == version.config.pool:
            model_cache.load(step.uid).result()
        elif reason := why_unserved(step.config.pool):
            raise Conflict(reason, f"step {path} ({step})")
    check_examples(GateRunner(version, plan), version.config.examples)
