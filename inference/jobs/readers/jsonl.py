"""JSON Lines. A line is an item of the native API, or only its inputs."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Raw

from batchline.codecs import json_tensors
from batchline.codecs.json_items import main_input
from batchline.codecs.native import NativeItem, NativeRequest
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.items import Items
from inference.jobs.readers.layout import folded, lay_out
from inference.jobs.readers.rows import Chunk, Reading, Rows, in_chunks

_SAMPLE_ROWS = 1000
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_VALUE = msgspec.json.Decoder(Raw)
_NULL = Raw(b"null")
_LIST_OF_ROWS = re.compile(rb'\[\s*($|\{(?!\s*"b64"))')


class _Line(NamedTuple):
    inputs: dict[str, Raw]
    # An item's other keys; None for a line that is only its inputs.
    around: dict[str, Raw] | None = None


def read(path: Path, reading: Reading) -> Rows:
    count = sum(1 for _ in _lines(path, reading))
    if not count:
        return Rows(0, [], iter(()))
    reader = _Reader(reading, next(in_chunks(islice(_lines(path, reading), _SAMPLE_ROWS), len)))
    return Rows(count, reader.notes, map(reader.chunk, in_chunks(_lines(path, reading), len)))


def _lines(path: Path, reading: Reading) -> Iterator[bytes]:
    """Those that hold anything. One that is too long comes as no bytes."""
    limit = reading.limits.max_body_bytes
    # Bytes that are not UTF-8 pass through, to fail their own line alone.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(limit + 1):
            if len(line) > limit and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = file.readline(2**20)
                yield b""
            elif line := line.strip():
                yield line.encode(errors="surrogateescape")


class _Reader:
    """The first lines show which columns the file has."""

    def __init__(self, reading: Reading, sample: list[bytes]) -> None:
        self._reading = reading
        self._inputs = reading.signature.input_names
        self._main = main_input(reading.signature)
        known = [*reading.options.keep, "id", *self._inputs]
        spellings, exact = {folded(name): name for name in known}, set(known)

        @lru_cache(2**14)
        def spell(key: str) -> str:
            return key if key in exact else spellings.get(folded(key), key)

        self._spell, self._exact = spell, exact

        if _LIST_OF_ROWS.match(sample[0]):
            raise BadRequest("the file is one JSON list; write a row a line, with no [ ] or commas")
        parsed = [self._parse(text) for text in sample]
        lines = [line for line in parsed if isinstance(line, _Line)]
        if not lines:
            raise BadRequest(f"expected one JSON object a line, in UTF-8; row 1: {parsed[0]}")
        cells = [cell for line in lines for cell in line.inputs.items()]
        seen = Counter(key for key, _ in cells)
        numbers = Counter(key for key, raw in cells if bytes(raw)[:1] in b"-0123456789")
        beside = {key for line in lines for key in line.around or ()} & {*reading.options.keep}
        names = [*seen, *sorted(beside - seen.keys())]
        shares = [numbers[name] / max(seen[name], 1) for name in names]
        layout = lay_out(reading.signature, reading.options, names, shares)
        self._kept = [names[column] for column in layout.kept]
        self._spread = {
            feed.spec.name: ([names[column] for column in feed.columns], feed.spec.shape)
            for feed in layout.feeds
            if feed.spread
        }
        # A key on most lines is a column, as in a table. Any other is an input, known or not.
        bare = Counter(key for line in lines if line.around is None for key in line.inputs)
        table = {key for key in bare if 2 * bare[key] > len(lines)}
        spread = {key for keys, _ in self._spread.values() for key in keys}
        self._dropped = {*table, *self._kept, "id"} - self._inputs | spread
        self.notes = layout.notes if table or spread else []

    def chunk(self, texts: list[bytes]) -> Chunk:
        reading = self._reading
        lines = [self._parse(text) for text in texts]
        items = [self._item(line) if isinstance(line, _Line) else line for line in lines]
        request = NativeRequest([], items, [], reading.options.parameters, None)
        try:
            checked = request.check(reading.signature, reading.limits)
        except TooLarge as error:
            # Only a line that stands alone is that long, unless the limit was set very low.
            checked = Items(len(texts), [], dict.fromkeys(range(len(texts)), error.bare()))
        ids = pa.array([_id(_cell(line, "id")) for line in lines], pa.string())
        kept = {
            name: pa.array([_cell(line, name) for line in lines], pa.large_string())
            for name in self._kept
        }
        return Chunk(checked, ids, kept, kept_is_json=True)

    def _parse(self, text: bytes) -> _Line | InvalidInput:
        if not text:
            limit = self._reading.limits.max_body_bytes
            return InvalidInput(f"the line is longer than {limit} bytes (BATCHLINE_MAX_BODY_BYTES)")
        try:
            if not text.isascii():
                text.decode()
            if self._main and text.startswith((b"[", b'"')):
                return _Line({self._main.name: json_tensors.decode(text, _VALUE)})
            row = json_tensors.decode(text, _OBJECT)
            inner = bytes(row.get("inputs", b""))
            if not inner.startswith(b"{") or (
                "inputs" in self._inputs and _OBJECT.decode(inner).keys() == {"b64"}
            ):
                return _Line(self._spelled(row))
            del row["inputs"]
            return _Line(self._spelled(json_tensors.decode(inner, _OBJECT)), self._spelled(row))
        except UnicodeError:
            return InvalidInput("the line is not UTF-8 text")
        except BadRequest as error:
            return InvalidInput(error.message.replace("the body", "the line"), error.path)

    def _spelled(self, row: dict[str, Raw]) -> dict[str, Raw]:
        if self._exact.issuperset(row):
            return row
        spelled = {self._spell(key): raw for key, raw in row.items()}
        if len(spelled) < len(row):
            raise BadRequest("two keys differ only in letter case")
        return spelled

    def _item(self, line: _Line) -> NativeItem | InvalidInput:
        inputs, around = line
        if self._spread or not self._dropped.isdisjoint(inputs):
            inputs = {key: raw for key, raw in inputs.items() if key not in self._dropped}
            for name, (keys, shape) in self._spread.items():
                inputs[name] = Raw(_nested([line.inputs.get(key, _NULL) for key in keys], shape))
        if not around:
            return NativeItem(inputs)
        for key in around.keys() - {"id", "parameters", *self._kept}:
            return InvalidInput("unknown key; expected inputs, id and parameters", key[:256])
        return NativeItem(inputs, parameters=around.get("parameters", Raw()))


def _nested(cells: list[Raw], shape: tuple[int, ...]) -> bytes:
    level = [bytes(cell) for cell in cells]
    for length in reversed(shape):
        step = len(level) if length == -1 else length
        level = [b"[%b]" % b",".join(level[at : at + step]) for at in range(0, len(level), step)]
    return level[0]


def _cell(line: _Line | InvalidInput, name: str) -> bytes | None:
    if isinstance(line, InvalidInput):
        return None
    raw = (line.around and line.around.get(name)) or line.inputs.get(name)
    return None if raw is None else bytes(raw)


def _id(text: bytes | None) -> str | None:
    return None if text is None else as_text(text)


def as_text(value: bytes | str) -> str | None:
    """A JSON string's own text, and any other value as it was written."""
    text = value.decode() if isinstance(value, bytes) else value
    if not text.startswith('"'):
        return None if text == "null" else text
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return text
