"""Picks among the formats whose body is a list of tensors: NDList, npy, npz and safetensors."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

from batchline.codecs.tensors import ndlist, npz, safetensors
from batchline.codecs.tensors.binding import check_carried
from batchline.codecs.tensors.elements import TensorList
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BadRequest

NDLIST = "tensor/ndlist"
NPY = "application/x-npy"
NPZ = "tensor/npz"
SAFETENSORS = "tensor/safetensors"

# The module of this package for each media type. It has `decode`, `encode` and `CANNOT_CARRY`.
FORMATS = {
    NDLIST: "ndlist",
    NPZ: "npz",
    SAFETENSORS: "safetensors",
}
_CODECS: dict[str, Any] = {form: import_module(f"{__package__}.{m}") for form, m in FORMATS.items()}
_DECODERS: dict[str, Callable[[bytes, Limits], TensorList]] = {NPY: npz.decode_npy} | {
    form: codec.decode for form, codec in _CODECS.items()
}
_ALIASES = {"tensor/npy": NPY, "application/x-npz": NPZ}


def media_type(header: str) -> str:
    """Return a Content-Type or Accept header in lower case, without its parameters."""
    name = header.partition(";")[0].strip().lower()
    return _ALIASES.get(name, name)


def request_format(body: bytes, content_type: str) -> str | None:
    """Return the body's format, or None. As in DJL, its bytes outrank its Content-Type."""
    if ndlist.is_ndlist(body):
        return NDLIST
    if safetensors.is_safetensors(body):
        return SAFETENSORS
    if body.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return NPZ
    if body.startswith(npz.NPY_MAGIC):
        return NPY
    label = media_type(content_type)
    return label if label in _DECODERS else None


def read(body: bytes, content_type: str, limits: Limits) -> TensorList:
    """Return the body's tensors, which may be read-only views of it."""
    form = request_format(body, content_type)
    if form is None:
        raise BadRequest("the body is not NDList, npy, npz or safetensors")
    return _DECODERS[form](body, limits)


def reply_format(accept: str, content_type: str) -> str | None:
    """Return npz if either header names it, else safetensors if either does, else None."""
    named = media_type(accept), media_type(content_type)
    return NPZ if NPZ in named else SAFETENSORS if SAFETENSORS in named else None


def check_reply_format(form: str, signature: Signature, outputs: Collection[str] = ()) -> None:
    """Refuse, before any work is done, a reply that the format could not hold."""
    check_carried(form, _CODECS[form].CANNOT_CARRY, signature, outputs)


def write(tensors: Tensors, form: str, request_body: bytes = b"") -> bytes:
    """Encode a reply in one of FORMATS. An NDList is in the dialect of the request."""
    listed: TensorList = list(tensors.items())
    if form == NDLIST:
        return ndlist.encode(listed, ndlist.is_python_dialect(request_body))
    body: bytes = _CODECS[form].encode(listed)
    return body
