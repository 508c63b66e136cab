"""Finds every route that the server has, in its own tables."""

import itertools
import re
from re import _parser
from typing import NamedTuple

from django.urls import URLResolver, get_resolver

from inference.http import django_bridge
from inference.urls import ROUTES
from registry.api.base import NoSuchRouteView

# The health routes, which need no key.
OPEN = re.compile(r"GET /(healthz|readyz|ping|v2/health/(live|ready))?")
# Known to other servers' clients, and answered with 501 and the reason.
UNSUPPORTED = re.compile(
    r".*:(classify|regress|explain)"
    r"|/v2/.*(/load|/unload|sharedmemory/.*|logging|/setting|/infer_stream)"
)


class Found(NamedTuple):
    """One method of one route."""

    method: str
    # Such as /v2/models/{name}/infer.
    path: str

    def __str__(self):
        return f"{self.method} {self.path}"

    @property
    def shape(self):
        """Return a value that is equal for paths that differ only in names or a last slash."""
        return self.method, re.sub(r"\{\w*\}", "{}", self.path).removesuffix("/")

    def filled(self, values):
        """Return the path with values for its names.

        A name is looked up after the word before it, as in `jobs/{id}`, and then alone.
        """

        def value(match):
            before, name = match[1] or "", match[2]
            return before + str(values.get(f"{before}{{{name}}}") or values[name])

        return re.sub(r"([\w-]+/)?\{(\w+)\}", value, self.path)


def url_patterns(patterns=None, prefix="/"):
    """Yield each of Django's URL patterns, with the regular expression of its whole path."""
    for each in get_resolver().url_patterns if patterns is None else patterns:
        regex = prefix + re.sub(r"^\^|(\$|\\Z)$", "", each.pattern.regex.pattern)
        if isinstance(each, URLResolver):
            yield from url_patterns(each.url_patterns, regex)
        else:
            yield regex, each


def api_routes():
    """Return the routes on the event loop, and those in Django's table outside the admin."""
    pairs = [(route.method, route.pattern) for route in ROUTES]
    for regex, pattern in url_patterns():
        regex, view = regex.removesuffix("/?"), getattr(pattern.callback, "cls", None)
        # Those of `django_bridge` are ROUTES again.
        if not (
            pattern.callback.__module__ == django_bridge.__name__
            or regex.startswith("/admin/")
            or view is NoSuchRouteView
        ):
            actions = getattr(pattern.callback, "actions", None)
            allowed = actions or (view().allowed_methods if view else ["GET"])
            methods = {method.upper() for method in allowed} - {"HEAD", "OPTIONS"}
            pairs += [(method, regex) for method in methods]
    return sorted({Found(method, path) for method, regex in pairs for path in _paths(regex)})


def admin_paths():
    regexes = [regex for regex, _ in url_patterns() if regex.startswith("/admin/")]
    return sorted({path for regex in regexes for path in _paths(regex)})


def _paths(regex):
    """Return a path for each choice and each optional part of the regular expression."""
    parsed = _parser.parse(regex)
    return _spellings(parsed, {number: name for name, number in parsed.state.groupdict.items()})


def _spellings(sequence, names):
    parts = [_part(str(kind), value, names) for kind, value in sequence]
    return ["".join(choice) for choice in itertools.product(*parts)]


def _part(kind, value, names):
    if kind == "LITERAL":
        return [chr(value)]
    if kind == "BRANCH":
        return [text for branch in value[1] for text in _spellings(branch, names)]
    if kind == "SUBPATTERN":
        return [f"{{{names[value[0]]}}}"] if value[0] in names else _spellings(value[3], names)
    assert kind.endswith("_REPEAT"), f"cannot spell {kind} in a route"
    return ["", *_spellings(value[2], names)] if value[:2] == (0, 1) else ["{any}"]
