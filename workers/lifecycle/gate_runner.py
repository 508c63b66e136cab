"""Runs a version's examples through the queues, for a gate."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from batchline.core.data.items import Block, Items
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from inference.serving.context import run_from_thread
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import GATE, PIPELINE_GATE, DispatchRequest
from workers.lifecycle.examples import EXAMPLES_KEY


class GateRunner:
    """Runs items through `dispatch`, as a caller's are run. `plan` is given for a pipeline.

    A gate has a thread of its own, and cannot call the model: it may be serving, and only a
    slot calls a loaded model.
    """

    def __init__(self, version: Version, plan: Plan | None = None) -> None:
        self.version = version
        self._plan = plan

    def run(self, blocks: Sequence[Block]) -> Items:
        request = self._request(Items(sum(map(len, blocks)), list(blocks)))
        run_from_thread(dispatch(request))
        return request.results

    def _request(self, items: Items) -> DispatchRequest:
        version, batching = self.version, self.version.config.batching
        if self._plan:
            timeout_ms = batching.run_timeout_ms
            return DispatchRequest(
                PIPELINE_GATE, version, items, EXAMPLES_KEY, timeout_ms, plan=self._plan
            )
        # It waits behind callers' items, for as long as they may, and is let into a full queue:
        # a busy version must not fail the gate, least of all in a rollback.
        timeout_ms = math.ceil(version.timeout_ms + batching.max_delay_ms + batching.run_timeout_ms)
        unlimited = replace(batching, max_queued_items=2**50, max_queued_bytes=2**50)
        version = replace(version, config=replace(version.config, batching=unlimited))
        return DispatchRequest(GATE, version, items, EXAMPLES_KEY, timeout_ms)
