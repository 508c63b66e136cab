"""Compresses and decompresses HTTP bodies, with a cap on what a body may inflate to."""

import re
import zlib

from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest
from batchline.core.system.reservations import reserved

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_STEP_BYTES = 2**22
_OFFER = re.compile(r"\s*(gzip|deflate|identity)\s*(?:;\s*q=([01](?:\.[0-9]*)?))?\s*")


def decompress(body: bytes, coding: str, limits: Limits) -> bytes:
    """Undo a `Content-Encoding`. The result is no larger than a body may be."""
    coding = coding.strip().lower()
    if coding in ("", "identity"):
        return body
    if coding not in _WINDOW_BITS:
        raise BadRequest(f"expected gzip or deflate, got {coding[:40]!r}", "Content-Encoding")
    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
    pieces, size = [], 0
    try:
        while not inflater.eof:
            step = min(_STEP_BYTES, limits.max_body_bytes + 1 - size)
            if not (piece := inflater.decompress(inflater.unconsumed_tail if size else body, step)):
                break
            pieces.append(piece)
            size += len(piece)
            limits.check_body(size)
            reserved().admit(size)
    except zlib.error as error:
        raise BadRequest(f"the body is not valid {coding}: {error}") from None
    if not inflater.eof:
        raise BadRequest(f"the {coding} body is cut short")
    if inflater.unused_data:
        raise BadRequest(f"bytes follow the end of the {coding} stream")
    reserved().use(len(body))
    return b"".join(pieces)


def choose_coding(accept_encoding: str) -> str | None:
    """Return the coding that an `Accept-Encoding` header prefers, or None for no compression."""
    offers = [_OFFER.fullmatch(offer) for offer in accept_encoding.lower().split(",")]
    weights = {offer[1]: float(offer[2] or 1) for offer in offers if offer}
    best = max(weights, key=weights.__getitem__, default="identity")
    return best if best != "identity" and weights[best] > 0 else None


def compress(body: bytes, coding: str) -> bytes:
    # Tensors gain little from the slower levels.
    return zlib.compress(body, 1, _WINDOW_BITS[coding])
