"""Protobuf schemas built from tables, each in a descriptor pool of its own.

The default pool allows a name once, and the clients of these protocols put theirs there. Tables
also work with every protobuf release, unlike generated code.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from batchline.codecs.tensors.budget import MAX_TENSORS
from batchline.codecs.tensors.elements import Buffer
from batchline.core.errors import BadRequest, TooLarge

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = ("bool", "bytes", "double", "float", "int32", "int64", "string", "uint32", "uint64")
_MAX_FIELDS = 4 * MAX_TENSORS


class Schema:
    """A proto3 file. Each message's class is an attribute.

    A message maps field numbers to `[repeated|map|oneof] type name`; a map's keys are strings.
    An enum maps numbers to names, and a service maps methods to `[stream] request response`.
    """

    def __init__(
        self,
        package: str,
        messages: Mapping[str, Mapping[int, str]],
        enums: Mapping[str, Mapping[int, str]],
        services: Mapping[str, Mapping[str, str]],
    ) -> None:
        self._package = package
        file = descriptor_pb2.FileDescriptorProto(
            name=f"batchline/{package}.proto", package=package, syntax="proto3"
        )
        for name, values in enums.items():
            enum = file.enum_type.add(name=name)
            for number, value in values.items():
                enum.value.add(name=value, number=number)
        self._enums = frozenset(enums)
        for name, fields in messages.items():
            message = file.message_type.add(name=name)
            for number, declaration in fields.items():
                self._add_field(message, number, declaration)
        for name, methods in services.items():
            service = file.service.add(name=name)
            for method, declaration in methods.items():
                *stream, request, response = declaration.split()
                service.method.add(
                    name=method,
                    input_type=f".{package}.{request}",
                    output_type=f".{package}.{response}",
                    client_streaming=bool(stream),
                    server_streaming=bool(stream),
                )
        self.pool: Any = descriptor_pool.DescriptorPool()
        self.pool.Add(file)
        for name in messages:
            descriptor = self.pool.FindMessageTypeByName(f"{package}.{name}")
            setattr(self, name, message_factory.GetMessageClass(descriptor))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the schema has no message {name}")

    def _add_field(self, message: Any, number: int, declaration: str) -> None:
        *label, kind, name = declaration.split()
        field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
        first, *others = name.split("_")
        field.json_name = first + "".join(map(str.capitalize, others))
        if label == ["map"]:
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            self._add_field(entry, 1, "string key")
            self._add_field(entry, 2, f"{kind} value")
            kind = f"{message.name}.{entry.name}"
        if label == ["oneof"]:
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
            field.oneof_index = 0
        elif label:
            field.label = _Field.LABEL_REPEATED
        if kind in _SCALARS:
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = _Field.TYPE_ENUM if kind in self._enums else _Field.TYPE_MESSAGE
            field.type_name = f".{self._package}.{kind}"


def parse(kind: Any, data: Buffer) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeError):
        raise BadRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def outer_fields(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each outermost field's tag, its start, the start of its value and its end.

    Two bytes on the wire can become a whole message in memory, so their number is limited.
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
