"""Reads what an installation has of a model, each part at most once."""

from contextlib import suppress
from functools import cached_property

from batchline.client.evaluations import EvaluationService
from batchline.client.interfaces import Data, Registry
from batchline.core.errors import NotFound


class InstalledModel:
    """A model as an installation has it. One that does not exist there has nothing."""

    def __init__(self, registry: Registry, evaluations: EvaluationService, name: str) -> None:
        self._registry, self._evaluations, self.name = registry, evaluations, name
        self._in_full: dict[int, Data] = {}
        self.data: Data = {}
        with suppress(NotFound):
            self.data = registry.model(name)

    @cached_property
    def versions(self) -> dict[int, Data]:
        """Return the versions' summaries by number, newest first."""
        rows = self._registry.versions(self.name) if self.data else []
        return {row["version"]: row for row in rows}

    @cached_property
    def aliases(self) -> dict[str, Data]:
        rows = self._registry.aliases(self.name) if self.data else []
        return {row["alias"]: row for row in rows}

    @cached_property
    def requirements(self) -> list[Data]:
        return self._registry.requirements(self.name) if self.data else []

    @cached_property
    def datasets(self) -> dict[str, Data]:
        rows = self._evaluations.datasets(self.name) if self.data else []
        return {row["name"]: row for row in rows}

    @cached_property
    def _requests(self) -> list[Data]:
        return self._registry.moves(self.name, status="awaiting") if self.data else []

    def requests(self, alias: str, kind: str) -> list[Data]:
        """List the changes of an alias, of one kind, that await approval."""
        return [move for move in self._requests if (move["alias"], move["kind"]) == (alias, kind)]

    def version(self, number: int) -> Data:
        """Return a version in full."""
        if number not in self._in_full:
            self._in_full[number] = self._registry.version(self.name, number)
        return self._in_full[number]

    def with_digest(self, digest: str | None) -> list[Data]:
        """Return the versions that have these files, in full."""
        return [self.version(n) for n, row in self.versions.items() if row["digest"] == digest]

    def sample(self, number: int) -> Data:
        return self._registry.sample(self.name, number)
