"""Merges small requests that are queued together, so that they share entries and arrays.

A trip through Redis and a worker costs about the same for one request as for thirty. Requests from
every protocol, and pipelines' steps, meet here once they are checked. Each keeps its own id, by
which a worker gives it its results and errors, and by which it is cancelled.

Small stored requests share entries too. Each keeps a part of its own, since it is settled alone.
"""

import time
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from batchline.core.data.items import Block
from batchline.core.data.parameters import parameters_key
from batchline.store.queue import messages
from batchline.store.queue.messages import EntryPart
from batchline.store.queue.shared_blobs import SharedBlob
from batchline.store.queue.submissions import Submission, shared_items

# An entry takes no further request once it is this large, since a script copies it.
_SHARED_BYTES = 2**18


class _NewEntryState(msgspec.Struct, gc=False, omit_defaults=True):
    """An entry's state as it is first written to Redis. `consumer.EntryState` reads it."""

    key: str
    items: int
    bytes: int
    timeout: int
    requests: int
    blobs: str
    reply: str = ""
    # The ids of its stored requests, with spaces between.
    stored: str = ""
    shared_blobs: dict[str, SharedBlob] = msgspec.field(default_factory=dict, name="loans")


class _Record(msgspec.Struct, array_like=True, gc=False):
    """A stored request as `enqueue.lua` reads it. Numbers that it stores are text already."""

    id: str
    idempotency: str
    digest: str
    # The indexes of the items that are invalid.
    failed: list[int]
    count: str
    open: str
    # Its entries among those of its group, counted from 1.
    first: int
    last: int
    timeout_ms: int
    keep_ms: str
    callback_url: str


class _NewEntry(msgspec.Struct, gc=False):
    """The parts of one entry, and the submissions that they come from."""

    owners: list[Submission]
    parts: list[EntryPart]
    # What further stored requests may add.
    spare_items: int = 0
    spare_bytes: int = 0


def merge(submissions: Sequence[Submission]) -> list["SubmissionGroup"]:
    """Group the submissions that can be admitted together: those of one API key to one queue."""
    alike: dict[Hashable, list[Submission]] = {}
    for s in submissions:
        if not (s.blobs or s.ids):
            limits = s.epoch, s.rate, s.ignores_memory_limit
            kind: Hashable = id(s.version), s.lane, s.key, limits, s.record is None
        else:
            kind = s.id
        if kind in alike:
            alike[kind].append(s)
        else:
            alike[kind] = [s]
    return [SubmissionGroup(each) for each in alike.values()]


class SubmissionGroup:
    """Packs one API key's submissions to one queue into entries that are admitted together."""

    def __init__(self, submissions: Sequence[Submission]) -> None:
        self.submissions = submissions
        self._entries: list[_NewEntry] = []
        self._now = time.monotonic()
        self._most = shared_items(submissions[0].version, submissions[0].lane)
        sharing: list[Submission] = []
        items = size = 0
        for submission in submissions:
            if submission.record and len(submission.parts) == 1:
                self._add_stored(submission)
                continue
            if submission.parts:
                self._add_packed(submission)
                continue
            items += len(submission.open)
            size += submission.size
            if sharing and (items > self._most or size > _SHARED_BYTES):
                self._add_merged(sharing)
                sharing, items, size = [], len(submission.open), submission.size
            sharing.append(submission)
        if sharing:
            self._add_merged(sharing)

    def arguments(self, values: list[bytes], reply_address: str) -> dict[str, Any]:
        """Return this group's arguments for `enqueue.lua`, and append its bytes to `values`."""
        first = self.submissions[0]
        items = size = 0
        for entry in self._entries:
            state = _state(entry, reply_address)
            items += state.items
            size += state.bytes
            values.append(messages.encode(messages.Entry(messages.FORMAT, entry.parts)))
            values.append(msgspec.json.encode(state))
        config = first.version.config
        return {
            "queue": first.queue,
            "version": str(first.version),
            "pool": config.pool,
            "epoch": first.epoch is not None and first.epoch,
            "key": first.key,
            "rate": first.rate or False,
            "ignores_memory_limit": first.ignores_memory_limit,
            "requests": len(first.ids) or len(self.submissions),
            "items": items,
            "bytes": size,
            "max_items": config.batching.max_queued_items,
            "max_bytes": config.batching.max_queued_bytes,
            "timeout": self._ms_until(min([each.deadline for each in self.submissions])),
            "entries": len(self._entries),
            "blobs": "" if first.shared_blobs else " ".join(first.blobs),
            "records": first.record is not None and self._records(values),
        }

    def queued(self, entry_ids: Sequence[str]) -> None:
        """Tell each submission the ids of the entries that hold its items."""
        for entry_id, entry in zip(entry_ids, self._entries, strict=True):
            for submission in entry.owners:
                submission.entry_ids.append(entry_id)

    def _records(self, values: list[bytes]) -> list[_Record]:
        """Describe the stored requests, and append their headers and errors to `values`."""
        places: dict[Submission, list[int]] = {}
        for place, entry in enumerate(self._entries, 1):
            for submission in entry.owners:
                places.setdefault(submission, []).append(place)
        records = []
        for submission, own in places.items():
            record, errors = submission.record, submission.items.errors
            assert record
            values.append(record.header)
            for index, error in errors.items():
                values.append(messages.encode_outcomes([messages.failed("", [index], error)]))
            records.append(
                _Record(
                    submission.id,
                    record.idempotency,
                    record.digest,
                    list(errors),
                    str(submission.items.count),
                    str(len(submission.open)),
                    own[0],
                    own[-1],
                    self._ms_until(submission.deadline),
                    str(record.keep_ms),
                    record.callback_url,
                )
            )
        return records

    def _add_stored(self, submission: Submission) -> None:
        """Add a stored request of one part, to the last entry if it fits and lasts as long."""
        (part,) = submission.parts
        part.timeout_ms = self._ms_until(submission.deadline)
        part.traceparent = submission.traceparent
        entry = self._entries[-1] if self._entries else None
        if not (
            entry
            and len(part.indexes) <= entry.spare_items
            and submission.size <= entry.spare_bytes
            and submission.timeout_ms == entry.owners[0].timeout_ms
        ):
            self._entries.append(entry := _NewEntry([], [], self._most, _SHARED_BYTES))
        entry.owners.append(submission)
        entry.parts.append(part)
        entry.spare_items -= len(part.indexes)
        entry.spare_bytes -= submission.size

    def _add_packed(self, submission: Submission) -> None:
        """Add a request that has packed its own parts. Only its small ones share an entry."""
        timeout_ms, items = self._ms_until(submission.deadline), self._most
        for part in submission.parts:
            part.timeout_ms, part.traceparent = timeout_ms, submission.traceparent
            items += len(part.indexes)
            if items > self._most:
                self._entries.append(_NewEntry([submission], []))
                items = len(part.indexes)
            self._entries[-1].parts.append(part)

    def _add_merged(self, submissions: list[Submission]) -> None:
        """Add one entry for small requests, with a part for all the blocks that are alike."""
        alike: dict[Hashable, list[tuple[Submission, Block]]] = {}
        for s in submissions:
            for block in s.items.blocks:
                kind = s.outputs, s.timeout_ms, s.traceparent, block.layout()
                if kind in alike:
                    alike[kind].append((s, block))
                else:
                    alike[kind] = [(s, block)]
        self._entries.append(_NewEntry(submissions, [self._part(each) for each in alike.values()]))

    def _part(self, members: list[tuple[Submission, Block]]) -> EntryPart:
        """Join blocks into one part. A web process keeps the deadlines before the last one's."""
        last, block = members[-1]
        request, indexes, tensors, merged = last.id, block.indexes, block.tensors, []
        if len(members) > 1:
            merged = [(submission.id, each.indexes) for submission, each in members]
            request, indexes = "", list(range(sum([len(own) for _, own in merged])))
            tensors = {
                name: np.concatenate([each.tensors[name] for _, each in members])
                for name in tensors
            }
        return EntryPart(
            request,
            indexes,
            messages.pack(tensors),
            parameters_key(block.parameters),
            last.outputs,
            self._ms_until(last.deadline),
            merged,
            last.traceparent,
        )

    def _ms_until(self, deadline: float) -> int:
        return max(round((deadline - self._now) * 1000), 1)


def _state(entry: _NewEntry, reply_address: str) -> _NewEntryState:
    first = entry.owners[0]
    state = _NewEntryState(first.key, 0, 0, 0, len(first.ids) or len(entry.owners), "")
    if first.record:
        state.stored = " ".join([each.id for each in entry.owners])
    else:
        state.reply = reply_address
    for part in entry.parts:
        state.items += len(part.indexes)
        state.bytes += part.size(first.blobs)
        state.timeout = max(state.timeout, part.timeout_ms)
        for name in first.blobs and [tensor.blob for tensor in part.tensors if tensor.blob]:
            state.blobs += f" {name}"
            if name in first.shared_blobs:
                state.shared_blobs[name] = first.shared_blobs[name]
    return state
