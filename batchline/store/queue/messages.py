"""Defines how entries and results are encoded in Redis: MessagePack, with tensors as raw bytes."""

import os
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from batchline.core.data.items import Block
from batchline.core.data.tensors import (
    DTYPES,
    NUMERIC_DATATYPES,
    TEXTS,
    Array,
    Tensors,
    datatype_of,
    object_array,
)
from batchline.core.errors import BatchlineError, InvalidOutput, error_from_code
from batchline.store import keys

FORMAT = 1
# From this size a tensor gets a key of its own, so that no script has to copy it.
BLOB_BYTES = 2**16
# Results larger than this travel in pieces, so that they hold up nothing else.
PIECE_BYTES = 4 * 2**20
# The limit on all the results of one request. `lua/lib/stored_requests.lua` has the same value.
MAX_RESULT_BYTES = 500 * 2**20
TOO_LARGE = InvalidOutput(
    f"the request's results are larger than {MAX_RESULT_BYTES} bytes; "
    "send fewer items at a time, or ask for fewer outputs"
)
# What a LargeReply starts with, among a web process's replies.
LARGE_MARK = b"#"

Blobs = dict[str, memoryview]
# A request's id, and the indexes that some of its items have in it.
Share = tuple[str, list[int]]


class PackedTensor(msgspec.Struct, array_like=True, gc=False):
    """A tensor in a message. Its bytes are in `data` or, if it is large, under the key `blob`."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: memoryview
    blob: str = ""


class EntryPart(msgspec.Struct, array_like=True, gc=False):
    """A block of items within an entry. `timeout_ms` counts from when it was queued.

    `request` is the submission that gets its results. If the items are several callers', `merged`
    lists their requests in the order of `indexes`. With no `request`, each of those gets its own.
    """

    request: str
    indexes: list[int]
    tensors: list[PackedTensor]
    parameters: bytes
    outputs: tuple[str, ...]
    timeout_ms: int
    merged: list[Share] = []
    # Set if its request is traced: the W3C header under which a worker adds its spans.
    traceparent: str = ""
    # Set if its request is stored and goes to the prediction log: the version's name.
    log_as: str = ""

    def size(self, blobs: Blobs) -> int:
        """Return the bytes that count against its queue's limit."""
        size = len(self.parameters)
        for tensor in self.tensors:
            size += len(blobs[tensor.blob] if tensor.blob else tensor.data)
        return size


class Entry(msgspec.Struct, array_like=True, gc=False):
    """The body of one entry in a queue's stream. It holds items of one or more requests."""

    format: int
    parts: list[EntryPart]


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """The results of some items of one request: tensors, or one error for them all.

    Tensors may instead hold the results of several requests, which `merged` then lists in order.
    """

    request: str
    indexes: list[int]
    tensors: list[PackedTensor]
    error: tuple[str, str, str | None] | None = None
    merged: list[Share] = []

    def blocks(self) -> list[tuple[str, Block]]:
        """Return each request's id with its own results."""
        tensors = unpack(self.tensors)
        if not self.merged:
            return [(self.request, Block(self.indexes, tensors))]
        # A view of a message may not be aligned, and each encoder would then copy its rows.
        tensors = {name: array.copy() for name, array in tensors.items()}
        blocks, stop = [], 0
        for request, indexes in self.merged:
            start, stop = stop, stop + len(indexes)
            rows = {name: array[start:stop] for name, array in tensors.items()}
            blocks.append((request, Block(indexes, rows)))
        return blocks

    def failure(self) -> BatchlineError | None:
        return None if self.error is None else error_from_code(*self.error)


class Outcomes(msgspec.Struct, array_like=True, gc=False):
    """The results that a worker sends in one message.

    `quick_items` tells the web process how many items the worker runs in one short turn.
    """

    format: int
    outcomes: list[Outcome]
    quick_items: int = 0


class LargeReply(msgspec.Struct, array_like=True, gc=False):
    """Says that the Outcomes of some items of a waiting request are in a blob."""

    format: int
    request: str
    blob: str
    size: int


encode = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(Entry).decode
decode_outcomes = msgspec.msgpack.Decoder(Outcomes).decode


def failed(request: str, indexes: list[int], error: BatchlineError) -> Outcome:
    return Outcome(request, indexes, [], (error.code, error.message, error.path))


def encode_outcomes(outcomes: list[Outcome], quick_items: int = 0) -> bytes:
    return encode(Outcomes(FORMAT, outcomes, quick_items))


def encode_large(reply: LargeReply) -> bytes:
    return LARGE_MARK + encode(reply)


def decode_large(message: bytes) -> LargeReply:
    return msgspec.msgpack.decode(message[len(LARGE_MARK) :], type=LargeReply)


def pack(tensors: Tensors, blobs: Blobs | None = None) -> list[PackedTensor]:
    """Turn arrays into PackedTensors.

    If `blobs` is given, large tensors are added to it without a copy, and only named in the result.
    """
    packed = []
    for name, array in tensors.items():
        datatype = NUMERIC_DATATYPES.get(array.dtype)
        if datatype and array.nbytes < BLOB_BYTES:
            packed.append(PackedTensor(name, datatype, array.shape, memoryview(array.tobytes())))
            continue
        datatype = datatype or datatype_of(array)
        tensor = PackedTensor(name, datatype, array.shape, _bytes_of(array, datatype))
        if blobs is not None and len(tensor.data) >= BLOB_BYTES:
            tensor.blob = keys.blob(os.urandom(12).hex())
            blobs[tensor.blob], tensor.data = tensor.data, memoryview(b"")
        packed.append(tensor)
    return packed


def unpack(packed: Sequence[PackedTensor], blobs: Mapping[str, bytes] = {}) -> Tensors:
    """Turn PackedTensors back into arrays. Numeric arrays are views of the message or the blob."""
    tensors = {}
    for tensor in packed:
        data = blobs[tensor.blob] if tensor.blob else tensor.data
        if tensor.datatype in TEXTS:
            tensors[tensor.name] = object_array(msgspec.msgpack.decode(data), tensor.shape)
        else:
            tensors[tensor.name] = np.ndarray(tensor.shape, DTYPES[tensor.datatype], data)
    return tensors


def _bytes_of(array: Array, datatype: str) -> memoryview:
    if datatype in TEXTS:
        return memoryview(encode(array.ravel().tolist()))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
