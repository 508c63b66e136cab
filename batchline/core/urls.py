"""Checks that an operator has allowed the server to call a URL."""

from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from batchline.core.errors import Forbidden

_PORTS = {"http": 80, "https": 443}


def check_url(url: str, allowed: Sequence[str], setting: str = "BATCHLINE_ALLOWED_URLS") -> None:
    """Raise Forbidden unless `url` is, or lies below, one of `allowed`, the value of `setting`.

    Scheme, host, port and whole path segments must match. A URL that two parsers might read
    differently matches nothing.
    """
    parts = _parts(url)
    prefixes = filter(None, map(_parts, allowed))
    if not parts or not any(parts[: len(prefix)] == prefix for prefix in prefixes):
        raise Forbidden(f"this server may not call {url[:200]!r}: it is not under {setting}")


def _parts(url: str) -> tuple[str, ...]:
    """Split a URL into scheme, host, port and path segments. Return () if it is ambiguous."""
    if not (url.isascii() and url.isprintable()) or " " in url or "\\" in url:
        return ()
    try:
        split = urlsplit(url)
        port = _PORTS[split.scheme] if split.port is None else split.port
    except (ValueError, KeyError):
        return ()
    if not split.hostname or "@" in split.netloc:
        return ()
    segments = [unquote(segment) for segment in split.path.removesuffix("/").split("/")[1:]]
    for segment in segments:
        # Servers differ on whether they decode these, and so on which path is meant.
        if segment.partition(";")[0] in (".", "..") or any(sign in segment for sign in "/\\%"):
            return ()
    return split.scheme, split.hostname, str(port), *segments
