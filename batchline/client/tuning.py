"""Lets `batchline tune` time a version on a remote server, through its API."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

from batchline.client.connection import Connection
from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.client.timing import tune_subject
from batchline.core.errors import BadRequest, NotFound
from batchline.core.names import Ref, parse_ref


def tune(
    registry: RemoteRegistry,
    ref: str,
    *,
    p99_ms: float = 100,
    batch_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256),
    seconds: float = 1,
    apply: bool = False,
) -> Data:
    """Time a version through the server, and return the report of `batchline tune --json`."""
    subject = RemoteSubject(registry.connection, parse_ref(ref))
    return tune_subject(subject, p99_ms, batch_sizes, (), seconds, apply, lambda _: None)


class RemoteSubject:
    """A `TuningSubject` that is timed by sending its examples to a server.

    A request of N items stands for a batch of N. That holds only up to the version's present
    `max_items`, so larger batches are not tried.
    """

    threads: int | None = None

    def __init__(self, connection: Connection, ref: Ref) -> None:
        self._call, number = connection.call, ref.target
        if isinstance(number, str):
            number = self._call("GET", f"models/{ref.model}")["aliases"].get(number)
            if number is None:
                raise NotFound(f"{ref.model} has no alias {ref.target!r}")
        self._path = f"models/{ref.model}/versions/{number}"
        version = self._call("GET", self._path)
        self._examples = version["config"].get("examples", [])
        self.name = f"{ref.model}@{number}"
        if not self._examples:
            raise BadRequest(
                f"{self.name} has no examples; add some, or run this on a worker's machine "
                "without BATCHLINE_URL, where dummy inputs will do"
            )
        self.most_items = 1 if version["runs_alone"] else version["config"]["batching"]["max_items"]
        self.inputs = f"its examples ({len(self._examples)})"
        self.where = (
            "through the server, as requests that share it with other callers, with the network "
            "and JSON included; threads, and batches over its max_items, cannot be tried from here"
        )

    def thread_counts(self) -> list[int | None]:
        return [None]

    def load(self, threads: int | None) -> Callable[[int], Callable[[], object]]:
        """Return a function that, given a size, prepares a request of that many examples."""
        items = cycle(
            [{"inputs": e["inputs"], "parameters": e.get("parameters", {})} for e in self._examples]
        )
        return lambda size: partial(self._predict, list(islice(items, size)))

    def apply(self, changes: dict[str, Any]) -> str:
        self._call("PATCH", self._path, json={"config": changes})
        return self.name

    def _predict(self, items: list[dict[str, Any]]) -> None:
        reply = self._call("POST", f"models/{self.name}/predict", json={"items": items})
        for result in reply["results"]:
            if "error" in result:
                raise BadRequest(f"a batch of {len(items)} failed: {result['error']['message']}")
