"""Loads the message classes of the `.proto` files in `proto/`, and parses untrusted messages.

`scripts/compile_protos.py` compiles those files into one descriptor set, which is checked in.
Unlike generated code, a descriptor set works with every protobuf release.
"""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from batchline.codecs.tensors.budget import MAX_TENSORS
from batchline.codecs.tensors.elements import Buffer
from batchline.core.errors import BadRequest, TooLarge

DESCRIPTOR_SET = files(__package__) / "proto/descriptors.binpb"
_MAX_FIELDS = 4 * MAX_TENSORS


class Schema:
    """Holds the message classes of one protobuf package, each as an attribute.

    Each schema has a private descriptor pool. The default pool allows a name only once, and
    clients such as tritonclient register the same names there.
    """

    def __init__(self, package: str) -> None:
        compiled = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes())
        (file,) = (file for file in compiled.file if file.package == package)
        self.pool: Any = descriptor_pool.DescriptorPool()
        self.pool.Add(file)
        for name, descriptor in self.pool.FindFileByName(file.name).message_types_by_name.items():
            setattr(self, name, message_factory.GetMessageClass(descriptor))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the schema has no message {name}")


def parse(kind: Any, data: Buffer) -> Any:
    """Parse `data` as a message of the class `kind`. Raises BadRequest if it is not one."""
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeError):
        raise BadRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def outer_fields(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Yield each outermost field's tag, its start, the start of its value and its end.

    Two bytes on the wire can become a whole message in memory, so the number of fields is limited.
    """
    end = 0
    for _ in range(_MAX_FIELDS):
        if end == len(data):
            return
        start = end
        tag, value = _varint(data, start)
        if tag & 7 == 2:
            size, value = _varint(data, value)
            end = value + size
        elif tag & 7 == 0:
            end = _varint(data, value)[1]
        elif tag & 7 in (1, 5):
            end = value + (8 if tag & 7 == 1 else 4)
        else:
            raise BadRequest(f"the message is not valid protobuf at offset {start}")
        if end > len(data):
            raise BadRequest(f"the message is cut short, or not protobuf, at offset {start}")
        yield tag, start, value, end
    raise TooLarge(f"the message has {_MAX_FIELDS} fields or more")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise BadRequest(f"the message is cut short, or not protobuf, at offset {start}")
