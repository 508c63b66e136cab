"""How a checked request gets to its results: through its version's queue, or step by step."""

from batchline.core.errors import BadRequest
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from batchline.store.queue.submissions import Submission
from inference.pipelines import stored, waiting
from inference.pipelines.trace import Trace
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.context import serving_context
from registry.auth.keys import Caller
from registry.versions.pipelines import current_plan


class Way:
    # The version of each step, and the trace if one was asked for.
    steps: dict[str, str] = {}
    trace: Trace | None = None

    async def send(self, submission: Submission, disconnected: DisconnectWaiter | None) -> bool:
        """Return once it is stored or answered: False if no queue has vouched for its epoch."""
        await (
            serving_context().store(submission)
            if submission.record
            else serving_context().run(submission, disconnected)
        )
        return True


class PipelineWay(Way):
    def __init__(self, plan: Plan, trace: Trace | None) -> None:
        self._plan, self.steps, self.trace = plan, plan.steps, trace

    @classmethod
    async def to(cls, version: Version, caller: Caller, traced: bool, kept: bool) -> Way:
        if traced and (kept or not version.inspection.graph):
            raise BadRequest("only a pipeline has a trace, and only on `predict`", "trace")
        plan = await serving_context().registry_cache.get(
            current_plan, version.model, version.number
        )
        return cls(plan, waiting.start_trace(plan, caller) if traced else None)

    async def send(self, submission: Submission, disconnected: DisconnectWaiter | None) -> bool:
        if submission.record:
            await stored.store(submission)
            return True
        return await waiting.answer(self._plan, submission, disconnected, self.trace)
