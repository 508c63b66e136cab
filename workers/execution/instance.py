"""Defines an instance: one loaded copy of a version, which runs one batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from batchline.core.data.items import Block, Items
from batchline.core.versions import Version
from workers.execution.calls import Calls
from workers.generation.generator import Generator


class Instance(ABC):
    """A loaded copy of a version, in the worker's process or in its own. One thread uses it.

    Setting `version` or `max_items` takes effect from the next run.
    """

    version: Version
    max_items: int
    # How many batches `run` should get at once.
    batches_a_claim: int
    # Set if the version's items run in a rolling batch.
    generator: Generator | None = None
    # Set if it has a process of its own, which also enforces its time limit.
    pid: int | None = None
    # Set if that process has started a server, which holds the model.
    server_pid: int | None = None

    @property
    def alive(self) -> bool:
        return True

    @property
    @abstractmethod
    def cpu_seconds(self) -> float:
        """Return a count of CPU time that rises by what each run uses."""

    @abstractmethod
    def run(self, blocks: Sequence[Block], calls: Calls | None = None, /) -> Items:
        """Give each item one result. Raise BrokenProcess if the instance can no longer be used."""

    @abstractmethod
    def modules(self) -> list[str]:
        """Return the names of the top-level modules that its process has imported."""

    @abstractmethod
    def close(self) -> None:
        """Give back its memory."""
