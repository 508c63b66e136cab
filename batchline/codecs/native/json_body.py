"""Reads the native API's JSON requests into checked items, and writes results as its replies."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from batchline.codecs import strict_json
from batchline.codecs.native.errors import STATUS, error_fields
from batchline.codecs.tensors import json_sizes, json_tensors
from batchline.core.config.version_config import DAY_MS, Milliseconds
from batchline.core.data.checks import check_columns, check_rows
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Array, Misfit, object_array
from batchline.core.errors import BadRequest, InvalidInput, TooLarge

EXPECTED = 'expected JSON such as {"items": [{"inputs": {…}}]}'
MAX_PARAMETER_BYTES = 2**16
_MAX_COPIED_BYTES = 2**23
_SMALL_BYTES = 2**20

ItemId = Annotated[str, Meta(max_length=256)]
# In JSON Schema, 1500.0 is an integer too.
_WholeMilliseconds = Annotated[float, Meta(ge=1, le=DAY_MS, multiple_of=1)]


class NativeItem(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """One item of a request, whose inputs and parameters are still JSON text."""

    inputs: dict[str, Raw]
    id: ItemId | None = None
    parameters: Raw = Raw()


class _Envelope(msgspec.Struct, forbid_unknown_fields=True, gc=False, kw_only=True):
    outputs: list[str] | None = None
    parameters: Raw = Raw()
    timeout_ms: Milliseconds | _WholeMilliseconds | None = None
    trace: bool = False
    callback_url: str | None = None


class _NativeBody(_Envelope, gc=False):
    items: list[NativeItem]


class _LooseBody(_Envelope, gc=False):
    items: list[Raw]


class _Id(msgspec.Struct):
    id: Any = None


_BODY = msgspec.json.Decoder(_NativeBody)
_LOOSE_BODY = msgspec.json.Decoder(_LooseBody)
_ITEM = msgspec.json.Decoder(NativeItem)
_PARAMETERS = msgspec.json.Decoder(Parameters | None)


class NativeRequest(msgspec.Struct):
    """A request whose envelope has been read, and whose tensors are still JSON text.

    A malformed item stands in `items` as its error, so that the others can still run.
    """

    ids: list[str]
    items: Sequence[NativeItem | InvalidInput]
    outputs: list[str]
    parameters: Parameters
    timeout_ms: int | None
    trace: bool = False
    callback_url: str | None = None

    def check(self, signature: Signature, limits: Limits) -> Items:
        """Decode the tensors and check them against the signature. A bad item gets an error."""
        checked = self._check_together(signature, limits) or check_rows(
            signature, *self.read_rows(signature, limits)
        )
        limits.check_elements(sum([a.size for b in checked.blocks for a in b.tensors.values()]))
        return checked

    def _check_together(self, signature: Signature, limits: Limits) -> Items | None:
        """Read each input of all the items in one pass, if all are scalars or plain numbers."""
        items = [i for i in self.items if isinstance(i, NativeItem) and not i.parameters]
        if len(items) != len(self.items):
            return None
        columns = {}
        for spec in signature.inputs:
            texts = [item.inputs[spec.name] for item in items if spec.name in item.inputs]
            if len(texts) == len(items):
                text = b"[%b]" % b",".join(texts)
                column = json_tensors.read_numbers(text, spec.datatype, limits)
                # In a column, a plain text would pass for bytes.
                if column is None and len(items) > 1 and spec.datatype != "BYTES":
                    column = _read_scalars(text, limits)
                if column is None:
                    return None
                columns[spec.name] = column
        if sum([len(item.inputs) for item in items]) != len(columns) * len(items):
            return None
        return check_columns(signature, columns, len(items), self.parameters)

    def read_rows(
        self, signature: Signature, limits: Limits
    ) -> tuple[list[dict[str, object] | InvalidInput], list[Parameters]]:
        """Return each item's inputs and parameters, for `check_rows`."""
        datatypes: dict[str, str] = {spec.name: spec.datatype for spec in signature.inputs}
        rows: list[dict[str, object] | InvalidInput] = []
        parameters = [self.parameters] * len(self.items)
        counted = json_sizes.Values(limits)
        for index, item in enumerate(self.items):
            if isinstance(item, InvalidInput):
                rows.append(item)
                continue
            try:
                if item.parameters:
                    parameters[index] = self.parameters | read_parameters(item.parameters, limits)
                for name in item.inputs.keys() - datatypes.keys():
                    # Another spelling of an input's name is read as that input, not as null.
                    (own,) = signature.respell({name: None})
                    if own in datatypes:
                        datatypes[name] = datatypes[own]
                rows.append(_read_inputs(item, datatypes, limits, counted))
            except (BadRequest, InvalidInput) as error:
                rows.append(InvalidInput(error.message, error.path))
        return rows, parameters


def read_request(body: bytes, limits: Limits) -> NativeRequest:
    """Read a request's envelope and ids. Raises BadRequest or TooLarge if it fails as a whole."""
    if len(body) > _SMALL_BYTES and (mentions := body.count(b'"inputs"')) > 2 * limits.max_items:
        limits.check_items(mentions)
    json_sizes.check_strings(body, limits)
    envelope: _Envelope
    items: Sequence[NativeItem | InvalidInput]
    try:
        envelope = strict_json.decode(body, _BODY)
        items, ids = envelope.items, [item.id for item in envelope.items]
        limits.check_items(len(items))
    except BadRequest:
        # Telling the good items from the bad takes an object for each, whatever they are.
        if len(body) > _SMALL_BYTES and body.count(b",") + body.count(b"[") > _SMALL_BYTES:
            raise
        envelope = _read_loosely(body)
        limits.check_items(len(envelope.items))
        items = [_read_item(raw) for raw in envelope.items]
        ids = [_read_id(raw) for raw in envelope.items]
    if envelope.parameters:
        copies = sum(isinstance(item, NativeItem) and bool(item.parameters) for item in items)
        if copies * len(envelope.parameters) > _MAX_COPIED_BYTES:
            message = f"{copies} items each lay their own over these; send fewer, or shorter ones"
            raise TooLarge(message, "parameters")
    return NativeRequest(
        _unique([str(index) if id is None else id for index, id in enumerate(ids)]),
        items,
        envelope.outputs or [],
        read_parameters(envelope.parameters, limits) if envelope.parameters else {},
        int(envelope.timeout_ms) if envelope.timeout_ms else None,
        envelope.trace,
        envelope.callback_url,
    )


def item_results_of(ids: Sequence[str], results: Items, with_outputs: bool = True) -> list[Any]:
    """Return the value of a reply's `results`, for `json_tensors.encode`."""
    entries: list[Any] = [None] * results.count
    for block in results.blocks:
        if not with_outputs:
            for index in block.indexes:
                entries[index] = {"id": ids[index], "status": "ok"}
            continue
        columns = [(name, json_tensors.writable(array)) for name, array in block.tensors.items()]
        for position, index in enumerate(block.indexes):
            outputs = {name: column[position] for name, column in columns}
            entries[index] = {"id": ids[index], "status": "ok", "outputs": outputs}
    for index, error in results.errors.items():
        entries[index] = {"id": ids[index], "status": "error", "error": error_fields(error)}
    return [
        entry or {"id": id, "status": "pending"} for id, entry in zip(ids, entries, strict=True)
    ]


def reply_status(results: Items) -> int:
    """Return 200 or, if every item failed, the status of the first error."""
    return STATUS[results.errors[0].code] if len(results.errors) == results.count else 200


def _unique(ids: list[str]) -> list[str]:
    if len(set(ids)) != len(ids):
        first: dict[str, int] = {}
        for index, id in enumerate(ids):
            if first.setdefault(id, index) != index:
                raise BadRequest(
                    f"{id!r} is also the id of items[{first[id]}]", f"items[{index}].id"
                )
    return ids


def _read_loosely(body: bytes) -> _LooseBody:
    try:
        return strict_json.decode(body, _LOOSE_BODY)
    except BadRequest as error:
        if error.path:
            raise
        raise BadRequest(f"{error.message}; {EXPECTED}") from error


def _read_item(raw: Raw) -> NativeItem | InvalidInput:
    try:
        return strict_json.decode(raw, _ITEM)
    except BadRequest as error:
        advice = "" if error.path else '; an item is {"inputs": {…}}'
        return InvalidInput(error.message + advice, error.path or "inputs")


def _read_id(raw: Raw) -> str | None:
    try:
        return msgspec.convert(msgspec.json.decode(raw, type=_Id).id, ItemId)
    except (ValueError, RecursionError):
        return None


def _read_scalars(text: bytes, limits: Limits) -> Array | None:
    """Read a table's column, with its texts and nulls. Return None if it may hold more."""
    if text.count(b"[") > 1 or b"{" in text:
        return None
    try:
        cells = json_tensors.read_values(text, limits)
    except Misfit:
        return None
    return object_array(cells, [len(cells)])


def _read_inputs(
    item: NativeItem, datatypes: dict[str, str], limits: Limits, counted: json_sizes.Values
) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, raw in item.inputs.items():
        row[name] = None
        if name in datatypes:
            text = bytes(raw)
            array = json_tensors.read_numbers(text, datatypes[name], limits)
            if array is None:
                counted.claim(text)
            try:
                row[name] = json_tensors.read_values(text, limits) if array is None else array
            except Misfit as error:
                raise InvalidInput(str(error), name) from None
    return row


def read_parameters(raw: Raw, limits: Limits) -> Parameters:
    try:
        if len(raw) > MAX_PARAMETER_BYTES:
            raise Misfit(f"longer than {MAX_PARAMETER_BYTES} bytes")
        json_tensors.check_depth(bytes(raw), limits)
        return strict_json.decode(raw, _PARAMETERS) or {}
    except (Misfit, BadRequest) as error:
        raise BadRequest(str(error).removeprefix("the body is "), "parameters") from None
