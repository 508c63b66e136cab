"""Says which addresses a remote version may call, and with which tokens.

A worker reads that from its settings. A model's process has none of them: the worker grants it
only what its own version needs.
"""

from contextlib import suppress
from functools import cache

import msgspec

from batchline.core.config.options import parse_options
from batchline.core.config.remote_options import RemoteOptions, parse_address
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.limits import Limits
from batchline.core.errors import Forbidden
from batchline.core.urls import check_url

# A reply is held to the limits of a request, but a batch may answer several requests at once.
_REQUESTS_A_REPLY = 16


class Grant(msgspec.Struct, tag=True, array_like=True):
    """The URLs that one version may call, each with its headers, and the limits on a reply."""

    headers: dict[str, dict[str, str]]
    limits: Limits


_granted: Grant | None = None


def grant_for(config: VersionConfig) -> Grant:
    """Return what a remote version's process needs of the worker's settings."""
    headers = {}
    for url in _urls(parse_options(config.runtime_options, RemoteOptions, "runtime_options")):
        with suppress(Forbidden):
            headers[url] = admit(url)
    return Grant(headers, reply_limits())


def accept(grant: Grant) -> None:
    """Use a grant in place of the settings, in this whole process."""
    global _granted
    _granted = grant


def admit(url: str) -> dict[str, str]:
    """Return the headers for calls to `url`. Raise Forbidden unless an operator allowed it."""
    if _granted:
        check_url(url, [url] if url in _granted.headers else [])
        return _granted.headers[url]
    from batchline import settings

    check_url(url, settings.BATCHLINE_ALLOWED_URLS)
    tokens = []
    for prefix, _, token in (entry.partition("=") for entry in settings.BATCHLINE_REMOTE_TOKENS):
        with suppress(Forbidden):
            check_url(url, [prefix])
            tokens.append((len(prefix), token))
    return {"authorization": f"Bearer {max(tokens)[1]}"} if tokens else {}


@cache
def reply_limits() -> Limits:
    """Return the limits on one reply of a remote server."""
    if _granted:
        return _granted.limits
    from batchline import settings

    return Limits(
        max_body_bytes=min(settings.BATCHLINE_LIMITS.max_body_bytes * _REQUESTS_A_REPLY, 2**31 - 1),
        max_elements=settings.BATCHLINE_LIMITS.max_elements * _REQUESTS_A_REPLY,
    )


def _urls(options: RemoteOptions) -> list[str]:
    """Return every URL that the version's protocol calls."""
    address = parse_address(options.url)
    assert address
    if options.protocol == "openai":
        return [f"{address.server}/v1/completions", f"{address.server}/v1/chat/completions"]
    if options.protocol == "grpc-v2":
        return [str(address)]
    if address.api == "v1":
        return [str(address), f"{address}/metadata", f"{address}:predict"]
    return [str(address), f"{address}/config", f"{address}/infer", f"{address.server}/v2"]
