"""Decodes a reply into a result for each item."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

import httpx
import msgspec
import numpy as np

from batchline.client.base_connection import error_of
from batchline.codecs.native import binary_form
from batchline.codecs.tensors.binding import at_item
from batchline.core.data.items import Block
from batchline.core.data.tensors import Array, object_array
from batchline.core.errors import BatchlineError, Conflict, error_from_code


class Result(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Holds one item's outputs, or its error. `result["y"]` is `result.outputs["y"]`."""

    id: str
    # The version that answered; None if the item reached none.
    version: int | None
    error: BatchlineError | None = None
    _outputs: dict[str, Any] | None = None
    # The request that held it, and its id in there, by which the log and feedback know it. They
    # differ from `Results.id` and `id` if the items went in several requests.
    request_id: str | None = None
    item_id: str | None = None

    @property
    def status(self) -> Literal["ok", "error", "pending"]:
        return "error" if self.error else "pending" if self._outputs is None else "ok"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def outputs(self) -> dict[str, Any]:
        """Return the outputs by name. Raise the item's error, or Conflict if it is pending."""
        if self.error:
            raise self.error.bare()
        if self._outputs is None:
            raise Conflict(f"the item {self.id!r} has no result yet")
        return self._outputs

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __repr__(self) -> str:
        return f"<Result {self.id!r}: {self._outputs if self.ok else self.error or 'pending'!r}>"


@dataclass(frozen=True, eq=False)
class Results(Sequence[Result]):
    """Holds a request's results, in the order of its items."""

    id: str
    model: str
    version: int
    status: Literal["pending", "done"]
    _results: list[Result] = field(repr=False)
    # The names of each output's elements.
    _columns: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    # The index of the caller's pandas frame or series.
    _index: Any = field(default=None, repr=False)
    # How long the server took, without the pauses before earlier attempts.
    _seconds: float = field(default=0, repr=False)

    @property
    def errors(self) -> dict[int, BatchlineError]:
        """Return the errors of the items that failed, by their positions."""
        return {index: result.error for index, result in enumerate(self) if result.error}

    def raise_for_errors(self) -> None:
        """Raise the first failed item's error, with a path that names the item."""
        for index, error in self.errors.items():
            raise at_item(index, error)

    def stack(self, name: str) -> Array:
        """Return one output of every item, stacked on a first axis. Raise the first error."""
        self.raise_for_errors()
        values = [result[name] for result in self]
        # numpy's own texts lose the zero bytes at their ends.
        if isinstance(values[0], str | bytes):
            return object_array(values, [len(values)])
        return np.array(values)

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each item, under the index of the frame that was sent.

        It has a column for each output, or for each of an output's classes or named elements, and
        the column `error`. An item that failed has missing outputs.
        """
        from batchline.client.result_frame import result_frame

        ids, index = [result.id for result in self], self._index
        if index is None and ids != [str(at) for at in range(len(ids))]:
            index = ids
        errors = [None if r.ok else str(r.error or "pending") for r in self]
        return result_frame([r._outputs or {} for r in self], errors, self._columns, index)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)


class _ResultJson(msgspec.Struct, gc=False):
    id: str
    outputs: dict[str, Any] | None = None
    error: dict[str, str] | None = None


class _ReplyJson(msgspec.Struct):
    id: str
    model: str
    version: int
    status: Literal["pending", "done"]
    results: list[_ResultJson]
    columns: dict[str, list[str]] = {}


_REPLY = msgspec.json.Decoder(_ReplyJson)


def read_results(reply: httpx.Response) -> Results:
    """Decode a reply's results, or raise the request's error.

    The HTTP status does not decide which, since a request whose items all failed still has results.
    """
    if reply.headers.get("Content-Type") == binary_form.MEDIA_TYPE:
        message = binary_form.decode(reply.content, None)
        return read_document(message.document, message.blocks)
    try:
        return read_document(reply.content)
    except (msgspec.DecodeError, UnicodeError):
        raise error_of(reply, reply.content) from None


def read_document(document: bytes, blocks: Sequence[Block] = ()) -> Results:
    """Decode a reply's JSON, and add the outputs that came as binary blocks."""
    reply = _REPLY.decode(document)
    for block in blocks:
        # A copy is aligned, and the caller's to change.
        columns = {name: list(array.copy()) for name, array in block.tensors.items()}
        for position, index in enumerate(block.indexes):
            reply.results[index].outputs = {name: c[position] for name, c in columns.items()}
    results = [
        Result(e.id, reply.version, _error(e.error), e.outputs, reply.id, e.id)
        for e in reply.results
    ]
    return Results(reply.id, reply.model, reply.version, reply.status, results, reply.columns)


def _error(fields: Mapping[str, str] | None) -> BatchlineError | None:
    return (
        error_from_code(fields["code"], fields["message"], fields.get("path")) if fields else None
    )
