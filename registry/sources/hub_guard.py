"""Keeps a server's downloads from Hugging Face, and their redirects, to allowed addresses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session, set_client_factory

from batchline.core.urls import check_url

# Where huggingface.co keeps its files. To allow a repository there is to allow its storage.
_STORAGE = (".hf.co", ".huggingface.co")

_allowed: ContextVar[Sequence[str] | None] = ContextVar("allowed", default=None)


@contextmanager
def only(allowed_urls: Sequence[str] | None) -> Iterator[None]:
    """Make this thread's hub client raise Forbidden for an address that is not allowed.

    With None, every address is allowed.
    """
    if allowed_urls is not None:
        _watch_requests()
    token = _allowed.set(allowed_urls)
    try:
        yield
    finally:
        _allowed.reset(token)


def check_target(url: str, endpoint: str, allowed_urls: Sequence[str]) -> None:
    """Raise Forbidden unless `url` is on the hub, in its own storage, or in `allowed_urls`."""
    target, hub = urlsplit(url), urlsplit(endpoint)
    stored = hub.netloc == "huggingface.co" and target.netloc.endswith(_STORAGE)
    if target.scheme != hub.scheme or not (stored or target.netloc == hub.netloc):
        # The query of a storage's address holds a signature.
        check_url(target._replace(query="").geturl(), allowed_urls)


@cache
def _watch_requests() -> None:
    def check(request: Any) -> None:
        if (allowed_urls := _allowed.get()) is not None:
            check_target(str(request.url), constants.ENDPOINT, allowed_urls)

    # Xet's native client would make requests that no hook sees.
    constants.HF_HUB_DISABLE_XET = True
    # A factory, since the hub's library makes a new client after a failed connection.
    usual = get_session()
    hooks = usual.event_hooks | {"request": [check, *usual.event_hooks["request"]]}
    set_client_factory(lambda: type(usual)(event_hooks=hooks, follow_redirects=True, timeout=None))
