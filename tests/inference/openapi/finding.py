"""Every route that the server has, read from its own tables."""

import itertools
import re
from re import _parser
from typing import NamedTuple

from inference.http import django_bridge
from inference.openapi.declared import url_patterns
from inference.urls import ROUTES
from registry.api.base import NoSuchRoute

# The health routes, which need no key.
OPEN = re.compile(r"GET /(healthz|readyz|ping|v2/health/(live|ready))?")
# Known to other servers' clients, and answered with 501 and the reason.
UNSUPPORTED = re.compile(
    r".*:(classify|regress|explain)"
    r"|/v2/.*(/load|/unload|sharedmemory/.*|logging|/setting|/infer_stream)"
)


class Found(NamedTuple):
    method: str
    # Such as /v2/models/{name}/infer.
    path: str

    def __str__(self):
        return f"{self.method} {self.path}"

    @property
    def shape(self):
        """The same for two spellings that differ in their names or a last slash."""
        return self.method, re.sub(r"\{\w*\}", "{}", self.path).removesuffix("/")

    def filled(self, values):
        """A name is looked up after the word before it, as in `jobs/{id}`, and then alone."""

        def value(match):
            before, name = match[1] or "", match[2]
            return before + str(values.get(f"{before}{{{name}}}") or values[name])

        return re.sub(r"([\w-]+/)?\{(\w+)\}", value, self.path)


def api_routes():
    """Those on the event loop, and those in Django's table outside the admin."""
    pairs = [(route.method, route.pattern) for route in ROUTES]
    for regex, pattern in url_patterns():
        regex, view = regex.removesuffix("/?"), getattr(pattern.callback, "view_class", None)
        # Those of `bridges` are ROUTES again.
        if not (
            pattern.callback.__module__ == django_bridge.__name__
            or regex.startswith("/admin/")
            or view is NoSuchRoute
        ):
            methods = set(view().allowed_methods) - {"HEAD", "OPTIONS"} if view else {"GET"}
            pairs += [(method, regex) for method in methods]
    return sorted({Found(method, path) for method, regex in pairs for path in _paths(regex)})


def admin_paths():
    regexes = [regex for regex, _ in url_patterns() if regex.startswith("/admin/")]
    return sorted({path for regex in regexes for path in _paths(regex)})


def _paths(regex):
    """One for each choice and each optional part."""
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
