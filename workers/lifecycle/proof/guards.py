"""Runs a proof's items on an instance that may crash or hang."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from batchline.core.data.items import Block, Items
from batchline.core.samples.sample import TrainingSample
from workers.execution.calls import Calls
from workers.execution.instance import Instance
from workers.execution.model_errors import BrokenProcess
from workers.lifecycle.proof.answers import Answer, Answers, ask, take_answers
from workers.supervision.shared_state import Deadline


class Guarded:
    """An instance whose calls have a deadline, also in the worker's own process."""

    def __init__(self, instance: Instance, deadline: Deadline) -> None:
        self.version = instance.version
        self._instance = instance
        self._deadline = deadline

    def run(self, blocks: Sequence[Block]) -> Items:
        watch = partial(self._deadline.watch, self._instance)
        try:
            watch()
            return self._instance.run(blocks, Calls(watch))
        finally:
            self._deadline.at = 0

    def ask(self, recorded: Answers) -> list[Answer]:
        """Return the answers to the recorded items, which are errors if they end the process."""
        with self._surviving():
            return ask(self, recorded.items)
        return ["the model exited or hung"] * len(recorded.items)

    def take_answers(self, tolerance: float, sample: TrainingSample | None) -> Answers:
        """Return the answers to record, which are none if the items end the process."""
        with self._surviving():
            return take_answers(self, tolerance, sample)
        return Answers()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Go on if the instance's own process ends."""
        try:
            yield
        except BrokenProcess:
            if self._instance.pid is None:
                raise


@contextmanager
def closed_on_error(instance: Instance) -> Iterator[Instance]:
    try:
        yield instance
    except BaseException:
        instance.close()
        raise
