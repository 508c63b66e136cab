"""Reads JSON Lines, in which a line is an item of the native API, or only its inputs."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from batchline.codecs import strict_json
from batchline.codecs.files.table_layout import TableHeader
from batchline.codecs.native.json_body import NativeItem, NativeRequest
from batchline.codecs.tensors import json_sizes
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.columns import check_width, folded
from batchline.core.data.items import Items
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.near_match import near_match
from inference.jobs.readers.rows import Chunk, Reading, Rows, in_chunks, note_empty_rows

_SAMPLE_ROWS = 1000
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_VALUE = msgspec.json.Decoder(Raw)
_NULL = Raw(b"null")
_STRING_OR_REST = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|[^"]+')
_LIST_OF_ROWS = re.compile(rb'\[\s*($|\{(?!\s*"b64"))')


class _JsonLine(NamedTuple):
    inputs: dict[str, Raw]
    # An item's other keys; None for a line that is only its inputs.
    around: dict[str, Raw] | None = None
    parameters: Raw = Raw()


# A line's index in its file, and its text.
_Numbered = tuple[int, bytes]


def read(path: Path, reading: Reading) -> Rows:
    count = last = 0
    for index, _ in numbered_lines(path, reading):
        count, last = count + 1, index
    if not count:
        return Rows(0, [], iter(()))
    sample = next(in_chunks(islice(numbered_lines(path, reading), _SAMPLE_ROWS), _size))
    reader = _JsonLinesReader(reading, [text for _, text in sample])
    if reading.keeps_all:
        reader.keep_every_key(text for _, text in numbered_lines(path, reading))
    chunks = map(reader.chunk, in_chunks(numbered_lines(path, reading), _size))
    return Rows(count, [*reader.notes, *note_empty_rows(count, last)], chunks)


def _size(line: _Numbered) -> int:
    return len(line[1])


def numbered_lines(path: Path, reading: Reading) -> Iterator[_Numbered]:
    """Yield each non-empty line with its index. A line that is too long comes as empty bytes."""
    limit = reading.limits.max_body_bytes
    # Bytes that are not UTF-8 pass through, to fail their own line alone.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for index, line in enumerate(iter(partial(file.readline, limit + 1), "")):
            if len(line) > limit and not line.endswith("\n"):
                while (rest := file.readline(2**20)) and not rest.endswith("\n"):
                    pass
                yield index, b""
            elif text := line.strip():
                yield index, text.encode(errors="surrogateescape")


def without_nan(text: bytes) -> bytes:
    """Make null of each bare NaN, which is how Python's json module writes a DataFrame's gap."""
    if b"NaN" not in text:
        return text
    return _STRING_OR_REST.sub(lambda m: m[1] or m[0].replace(b"NaN", b"null"), text)


class _JsonLinesReader:
    """Turns lines into checked items. It learns the file's columns from a sample of lines."""

    def __init__(self, reading: Reading, sample: list[bytes]) -> None:
        signature = reading.signature
        self._reading = reading
        self._inputs = signature.input_names
        self._main = main_input(signature)
        elements = [name for spec in signature.inputs for name in spec.columns]
        exact = {*reading.kept_by_name, "id", *self._inputs, *elements}
        alike = Counter(map(folded, exact))
        spellings = {folded(name): name for name in exact if alike[folded(name)] == 1}

        @lru_cache(2**14)
        def spell(key: str) -> str:
            return key if key in exact else spellings.get(folded(key), key)

        self._spell, self._exact = spell, exact

        if _LIST_OF_ROWS.match(sample[0]):
            raise BadRequest("the file is one JSON list; write a row a line, with no [ ] or commas")
        parsed = [self._parse(text) for text in sample]
        lines = [line for line in parsed if isinstance(line, _JsonLine)]
        if not lines:
            raise BadRequest(f"expected one JSON object a line, in UTF-8; row 1: {parsed[0]}")
        cells = [cell for line in lines for cell in line.inputs.items()]
        seen = Counter(key for key, _ in cells)
        check_width(len(seen))
        numbers = Counter(key for key, raw in cells if bytes(raw)[:1] in b"-0123456789")
        beside = {key for line in lines for key in line.around or ()} & {*reading.kept_by_name}
        names = [*seen, *sorted(beside - seen.keys())]
        nulls = Counter(key for key, raw in cells if raw == _NULL)
        shares = [numbers[name] / max(seen[name] - nulls[name], 1) for name in names]

        def ids_in(column: int) -> list[str | None]:
            return [_id(_cell(line, names[column])) for line in lines]

        has_ids = any("id" in (line.around or ()) for line in lines)
        layout = reading.lay_out(TableHeader(names, shares), None if has_ids else ids_in)
        self._kept = [names[column] for column in layout.kept]
        # A key that is kept by its name is not a misspelling of another.
        self._named = {*reading.kept_by_name}
        self._spread = {
            feed.spec.name: ([names[column] for column in feed.columns], feed.spec.shape)
            for feed in layout.feeds
            if feed.spread
        }
        # A key on most lines is a column, as in a table. Any other may be a typo on its line.
        bare = Counter(key for line in lines if line.around is None for key in line.inputs)
        table = {key for key in bare if 2 * bare[key] > len(lines)}
        table = {key for key in table if not _is_parameters(key)}
        spread = {key for keys, _ in self._spread.values() for key in keys}
        self._dropped = {*table, *self._named, "id"} - self._inputs | spread
        self.notes = layout.notes
        used = [spec for spec in signature.inputs if not spec.ignored]
        self._wanted = sorted(
            {spec.name for spec in used if spec.name not in self._spread} | spread
        )
        self._parameters = {folded(spec.name) for spec in signature.parameters}
        # Some writers leave a null's key out.
        self._gaps = {spec.name: _NULL for spec in used if spec.nullable and spec.name in seen}
        self._meant = lru_cache(2**14)(self._meant_by)

    def keep_every_key(self, texts: Iterator[bytes]) -> None:
        """Keep the keys of all lines, and not only those of the sample."""
        keys = dict.fromkeys(self._kept)
        for line in map(self._parse, texts):
            if isinstance(line, _JsonLine):
                beside = [key for key in line.around or () if key != "parameters"]
                keys |= dict.fromkeys([*beside, *line.inputs])
                check_width(len(keys))
        self._kept = list(keys)

    def chunk(self, numbered: list[_Numbered]) -> Chunk:
        indexes, texts = zip(*numbered, strict=True)
        reading = self._reading
        lines = [self._parse(text) for text in texts]
        items = [self._item(line) if isinstance(line, _JsonLine) else line for line in lines]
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
        return Chunk(checked, ids, kept, kept_is_json=True, indexes=np.array(indexes))

    def _parse(self, text: bytes) -> _JsonLine | InvalidInput:
        if not text:
            limit = self._reading.limits.max_body_bytes
            return InvalidInput(f"the line is longer than {limit} bytes (BATCHLINE_MAX_BODY_BYTES)")
        try:
            if not text.isascii():
                text.decode()
            json_sizes.check_strings(text, self._reading.limits)
            text = without_nan(text)
            if self._main and text.startswith((b"[", b'"')):
                return _JsonLine({self._main.name: strict_json.decode(text, _VALUE)})
            row = strict_json.decode(text, _OBJECT)
            inner = bytes(row.get("inputs", b""))
            if not inner.startswith(b"{") or (
                "inputs" in self._inputs and _OBJECT.decode(inner).keys() == {"b64"}
            ):
                own = Raw() if "parameters" in self._exact else row.pop("parameters", Raw())
                return _JsonLine(self._spelled(row), None, own)
            del row["inputs"]
            inputs = self._spelled(strict_json.decode(inner, _OBJECT))
            return _JsonLine(inputs, self._spelled(row), row.get("parameters", Raw()))
        except UnicodeError:
            return InvalidInput("the line is not UTF-8 text; set the option `encoding`")
        except (BadRequest, TooLarge) as error:
            return InvalidInput(error.message.replace("the body", "the line"), error.path)

    def _spelled(self, row: dict[str, Raw]) -> dict[str, Raw]:
        if self._exact.issuperset(row):
            return row
        check_width(len(row))
        spelled = {self._spell(key): raw for key, raw in row.items()}
        if len(spelled) < len(row):
            raise BadRequest("two keys differ only in letter case or in punctuation")
        return spelled

    def _item(self, line: _JsonLine) -> NativeItem | InvalidInput:
        inputs, around, parameters = line
        if around is None and not self._inputs.issuperset(inputs):
            for key in sorted(inputs.keys() - self._inputs - self._dropped):
                if folded(key) in self._parameters:
                    return InvalidInput("a parameter belongs under `parameters`", key[:256])
                if (meant := self._meant(key)) and meant not in inputs:
                    return InvalidInput(f"unknown name; did you mean {meant}?", key[:256])
            inputs = {key: raw for key, raw in inputs.items() if key in self._inputs}
        elif not self._dropped.isdisjoint(inputs):
            inputs = {key: raw for key, raw in inputs.items() if key not in self._dropped}
        for key in sorted((around or {}).keys() - {"id", "parameters", *self._named}):
            if key in self._inputs or folded(key) in self._parameters or _is_parameters(key):
                return InvalidInput("unknown key; expected inputs, id and parameters", key[:256])
        inputs = self._gaps | inputs if self._gaps and around is None else inputs
        for name, (keys, shape) in self._spread.items():
            if any(key in line.inputs for key in keys):
                cells = [line.inputs.get(key, _NULL) for key in keys]
                inputs = inputs | {name: Raw(_nested(cells, shape))}
        return NativeItem(inputs, parameters=parameters)

    def _meant_by(self, key: str) -> str | None:
        """Return the name that an unknown key is probably a misspelling of."""
        return "parameters" if _is_parameters(key) else near_match(key, self._wanted)


@lru_cache(2**10)
def _is_parameters(key: str) -> bool:
    return folded(key) == "params" or bool(near_match(key, ["parameters"]))


def _nested(cells: list[Raw], shape: tuple[int, ...]) -> bytes:
    level = [bytes(cell) for cell in cells]
    for length in reversed(shape):
        step = len(level) if length == -1 else length
        level = [b"[%b]" % b",".join(level[at : at + step]) for at in range(0, len(level), step)]
    return level[0]


def _cell(line: _JsonLine | InvalidInput, name: str) -> bytes | None:
    if isinstance(line, InvalidInput):
        return None
    raw = (line.around and line.around.get(name)) or line.inputs.get(name)
    return None if raw is None else bytes(raw)


def _id(text: bytes | None) -> str | None:
    return None if text is None else as_text(text)


def as_text(value: bytes | str) -> str | None:
    """Return a JSON string's own text, None for null, and any other value as it was written."""
    text = value.decode() if isinstance(value, bytes) else value
    if not text.startswith('"'):
        return None if text == "null" else text
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return text
