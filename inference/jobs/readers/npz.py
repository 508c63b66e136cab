"""Reads NumPy's npz, in which each array is a column and its first axis counts rows.

Nothing is unpickled.
"""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from batchline.codecs.files.table_layout import TableHeader, TableLayout, vector_input
from batchline.core.data.columns import check_width, folded
from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest, TooLarge
from inference.jobs.readers.rows import Chunk, Reading, Rows, rows_per_chunk
from inference.jobs.readers.tables import TableReader


class _NpzArray:
    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.name = entry.filename.removesuffix(".npy")
        if entry.flag_bits & 1:
            raise BadRequest("the array is encrypted", self.name[:256])
        self._file: IO[bytes] = archive.open(entry)
        first = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(self._file)
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._declared = entry.file_size

    def check(self, count: int, reading: Reading) -> None:
        name = self.name[:256]
        if self.dtype.kind not in "biufSU" or (self.dtype.kind == "f" and self.dtype.itemsize > 8):
            hint = "; save text with astype(str)" if self.dtype.hasobject else ""
            raise BadRequest(f"arrays of {self.dtype} are not supported{hint}", name)
        if self.shape[:1] != (count,):
            shape = list(self.shape)
            raise BadRequest(f"expected a first axis of {count}, a row an item, got {shape}", name)
        if min(self.shape) < 0 or not self.row_bytes or count * self.row_bytes > self._declared:
            raise BadRequest(f"the data does not fill the shape {list(self.shape)}", name)
        reading.limits.check_body(self.row_bytes)

    def slices(self, rows: int) -> Iterator[Array]:
        starts = range(0, self.shape[0], rows)
        if not self._fortran:
            for start in starts:
                data = self._file.read(min(rows, self.shape[0] - start) * self.row_bytes)
                yield np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
            return
        # A row's elements lie all over the member, as they do in a DataFrame's values.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self._file, copy, 2**20)
            copy.flush()
            for start in starts:
                whole = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
                yield np.array(whole[start : start + rows], order="C")


def read(path: Path, reading: Reading) -> Rows:
    with ExitStack() as resources:
        archive = resources.enter_context(zipfile.ZipFile(path))
        if sum(entry.file_size for entry in archive.infolist()) > reading.max_unpacked_bytes:
            raise TooLarge(
                f"the arrays are larger than {reading.max_unpacked_bytes} bytes "
                "(BATCHLINE_MAX_UNPACKED_BYTES)"
            )
        check_width(len(archive.infolist()))
        members = [_NpzArray(archive, entry) for entry in archive.infolist()]
        given = {folded(member.name) for member in members}
        free = [spec.name for spec in reading.signature.inputs if folded(spec.name) not in given]
        unnamed = {f"arr_{number}": name for number, name in enumerate(free)}
        # More arrays than inputs are the elements of a vector.
        unnamed = {} if f"arr_{len(free)}" in given and vector_input(reading.signature) else unnamed
        names = [unnamed.get(member.name, member.name) for member in members]
        numeric = [float(len(m.shape) == 1 and m.dtype.kind in "iuf") for m in members]
        layout = reading.lay_out(TableHeader(names, numeric))
        used = {column: members[column] for column in layout.used}
        count = max((member.shape[0] for member in used.values() if member.shape), default=0)
        for member in used.values():
            member.check(count, reading)
        return Rows(count, layout.notes, _chunks(resources.pop_all(), used, layout, reading))


def _chunks(
    resources: ExitStack, members: dict[int, _NpzArray], layout: TableLayout, reading: Reading
) -> Iterator[Chunk]:
    reader = TableReader(layout, reading)
    rows = rows_per_chunk(sum(member.row_bytes for member in members.values()))
    with resources:
        for arrays in zip(*(member.slices(rows) for member in members.values()), strict=True):
            columns = dict(zip(members, map(_column, arrays), strict=True))
            yield reader.chunk(columns, len(arrays[0]))


def _column(array: Array) -> pa.Array:
    flat = array.astype(array.dtype.newbyteorder("="), copy=False).ravel()
    # Arrow would end each text at its first NUL.
    column = pa.array(flat.astype(object) if flat.dtype.kind in "SU" else flat)
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column
