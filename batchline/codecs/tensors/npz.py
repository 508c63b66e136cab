"""Reads NumPy's npy and npz, and writes npz. It never evaluates a header or unpickles."""

import io
import itertools
import re
import zipfile
import zlib

import numpy as np

from batchline.codecs.tensors.budget import MAX_TENSORS, SizeBudget
from batchline.codecs.tensors.elements import TensorList, cannot_carry, from_bytes
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, TEXTS, Array, datatype_of
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.system.reservations import reserved

CANNOT_CARRY = frozenset({"BF16"})
NPY_MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 10_000
_MAX_DIRECTORY_BYTES = 400 * MAX_TENSORS
_DATATYPES = {dtype.str[1:]: name for name, dtype in DTYPES.items() if dtype.kind in "biuf"}
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*['"]([<>|=]?)([A-Za-z])([0-9]{0,8})['"]""")
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(((?: *[0-9]{1,19}L? *(?:,|(?=\))))*) *\)""")
_UNNAMED = re.compile(r"arr_([0-9]{1,9})")


def decode_npy(body: bytes, limits: Limits) -> TensorList:
    return [(None, _read_array(body, "tensor 0", SizeBudget(limits, 1)))]


def decode(body: bytes, limits: Limits) -> TensorList:
    """Return the tensors of an npz. Those named `arr_N` count as unnamed."""
    try:
        with _open(body) as archive:
            members = archive.infolist()
            budget = SizeBudget(limits, len(members))
            limits.check_body(size := sum(member.file_size for member in members))
            reserved().expect(size)
            if sum(member.compress_size for member in members) > len(body):
                raise BadRequest("the npz declares more data than it holds")
            return unname([_read_member(archive, member, budget) for member in members])
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise BadRequest(f"not a valid npz: {str(error)[:200] or 'it is cut short'}") from None
    except NotImplementedError as error:
        raise BadRequest(f"the npz uses what is not supported: {error}") from None


def encode(tensors: TensorList) -> bytes:
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as archive:
        for name, array in with_names(tensors):
            member = io.BytesIO()
            np.save(member, _fixed_width(array, name), allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getbuffer())
    return body.getvalue()


def unname(tensors: list[tuple[str, Array]]) -> TensorList:
    """Drop the names `arr_N`, and put those tensors last, in the order of N."""
    named: TensorList = []
    numbered = []
    for name, array in tensors:
        if match := _UNNAMED.fullmatch(name):
            numbered.append((int(match[1]), array))
        else:
            named.append((name, array))
    return named + [(None, array) for _, array in sorted(numbered, key=lambda pair: pair[0])]


def with_names(tensors: TensorList) -> list[tuple[str, Array]]:
    numbers = itertools.count()
    return [(name or f"arr_{next(numbers)}", array) for name, array in tensors]


class _BoundedZipSource(io.BytesIO):
    """Refuses a large zip directory, which zipfile reads in one call and turns into objects."""

    opening = True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.opening and size is not None and size > _MAX_DIRECTORY_BYTES:
            raise TooLarge(f"the npz lists more than {MAX_TENSORS} tensors")
        return super().read(size)


def _open(body: bytes) -> zipfile.ZipFile:
    source = _BoundedZipSource(body)
    archive = zipfile.ZipFile(source)
    source.opening = False
    return archive


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, budget: SizeBudget
) -> tuple[str, Array]:
    name = member.filename.removesuffix(".npy")
    plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not plain or member.flag_bits & 1:
        raise BadRequest("an npz member must be stored or deflated, not encrypted", name[:256])
    with archive.open(member) as file:
        # Without a size, zipfile would inflate everything first and trim it afterwards.
        return name, _read_array(file.read(member.file_size), name[:256], budget)


def _read_array(body: bytes, name: str, budget: SizeBudget) -> Array:
    if not body.startswith(NPY_MAGIC) or body[6:7] not in (b"\x01", b"\x02", b"\x03"):
        raise BadRequest("not an npy array of version 1, 2 or 3", name)
    start = 10 if body[6] == 1 else 12
    end = start + int.from_bytes(body[8:start], "little")
    if end > min(len(body), _MAX_HEADER_BYTES):
        raise BadRequest("the npy header is cut short or too long", name)
    header = body[start:end].decode("latin-1")
    descr, order, lengths = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (descr and order and lengths):
        raise BadRequest("the npy header does not describe an array of one plain type", name)
    byte_order, kind, width = descr.groups()
    datatype = _datatype(kind, width, name)
    shape = [int(length) for length in re.findall("[0-9]+", lengths[1])]
    count = budget.claim(name, datatype, shape)
    fortran = order[1] == "True"
    stored = shape[::-1] if fortran else shape
    data = memoryview(body)[end:]
    if datatype in TEXTS:
        array = _read_text(data, name, np.dtype(byte_order + kind + width), count).reshape(stored)
    else:
        array = from_bytes(data, name, datatype, stored, byte_order == ">")
    return array.T.copy() if fortran else array


def _datatype(kind: str, width: str, name: str) -> str:
    if kind in "SU" and int(width or 0):
        return "BYTES" if kind == "S" else "STRING"
    if kind + width in _DATATYPES:
        return _DATATYPES[kind + width]
    hint = {
        "O": "; it is a pickle, which is never loaded. Save text with astype(str)",
        "V": "; npy loses the type of BF16 data, so send it as safetensors",
    }.get(kind, "")
    raise BadRequest(f"the npy type {kind}{width} is not supported{hint}", name)


def _read_text(data: memoryview, name: str, dtype: np.dtype[np.generic], count: int) -> Array:
    if len(data) != count * dtype.itemsize:
        raise BadRequest(f"expected {count * dtype.itemsize} bytes of text, got {len(data)}", name)
    if dtype.kind == "U":
        points = np.frombuffer(data, f"{dtype.byteorder}u4")
        if ((points > 0x10FFFF) | (points >> 11 == 0xD800 >> 11)).any():
            raise BadRequest("the text is not valid Unicode", name)
        dtype, data = dtype.newbyteorder("="), points.astype(np.uint32).data
    return np.frombuffer(data, dtype).astype(object)


def _fixed_width(array: Array, name: str) -> Array:
    datatype = datatype_of(array)
    if datatype in CANNOT_CARRY:
        raise cannot_carry("npz", name, datatype)
    if datatype not in TEXTS:
        # DJL refuses Fortran order.
        return np.asarray(array, order="C")
    if any(element[-1:] in ("\0", b"\0") for element in array.flat):
        raise cannot_carry("npz", name, "text that ends in NUL")
    return array.astype(str if datatype == "STRING" else bytes, order="C")
