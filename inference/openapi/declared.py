"""The routes whose handlers carry a `declare`, found in Django's table of URLs."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_origin

from django.urls import URLPattern, URLResolver, get_resolver
from msgspec import Meta

from inference.openapi.document import BINARY, JSON, Content, Operation
from registry.api.access import CanManage
from registry.api.contract import Contract, File, Page

_METHODS = ("get", "post", "put", "patch", "delete")
_GROUP = re.compile(r"\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)")
_PAGING = {"limit": Annotated[int, Meta(ge=1, le=1000)], "offset": Annotated[int, Meta(ge=0)]}
_SCOPE = "Needs a key with the scope `manage`."


def url_patterns(
    patterns: Sequence[URLPattern | URLResolver] | None = None, prefix: str = "/"
) -> Iterator[tuple[str, URLPattern]]:
    """Each with the regular expression of its whole path, without anchors."""
    for each in get_resolver().url_patterns if patterns is None else patterns:
        regex = prefix + re.sub(r"^\^|(\$|\\Z)$", "", each.pattern.regex.pattern)
        if isinstance(each, URLResolver):
            yield from url_patterns(each.url_patterns, regex)
        else:
            yield regex, each


def path_template(regex: str) -> str:
    """`/models/(?P<model>[^/]+)/?` as `/models/{model}`."""
    return _GROUP.sub(r"{\1}", regex).removesuffix("/?").replace("\\", "")


def operations() -> Iterator[Operation]:
    for regex, pattern in url_patterns():
        view = getattr(pattern.callback, "view_class", None)
        for method in _METHODS:
            handler = getattr(view, method, None) or getattr(view, f"on_{method}", None)
            if hasattr(handler, "contract"):
                manages = CanManage in getattr(view, "permission_classes", ())
                yield _operation(method.upper(), path_template(regex), handler, manages)


def _operation(method: str, path: str, handler: Any, manages: bool) -> Operation:
    contract: Contract = handler.contract
    text = inspect.getdoc(handler) or ""
    paged = any(get_origin(kind) is Page for kind in contract.replies.values())
    bodies = {JSON: contract.body, "multipart/form-data": contract.form}
    return Operation(
        method,
        path,
        f"{text}\n\n{_SCOPE}" if manages else text,
        {status: _content(kind) for status, kind in contract.replies.items()},
        {media: kind for media, kind in bodies.items() if kind},
        {**contract.query, **(_PAGING if paged else {})},
        tag=_tag(handler),
    )


def _content(kind: Any) -> Content:
    return {} if kind is None else {"*/*": BINARY} if kind is File else {JSON: kind}


def _tag(handler: Any) -> str:
    """The name of its file, or of the package if the file's says nothing."""
    *_, name = (part for part in handler.__module__.split(".") if part not in ("api", "views"))
    return str(name).replace("_", " ").capitalize()
