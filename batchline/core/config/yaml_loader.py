"""Reads YAML into plain data, within limits of size and depth."""

import re
from typing import Any

import yaml

from batchline.core.errors import InvalidConfig, TooLarge

# Each value takes some microseconds to read.
_MAX_YAML_VALUES = 200_000
_MAX_DEPTH = 64


def load_yaml(text: str | bytes, what: str) -> Any:
    """Parse YAML, or raise InvalidConfig or TooLarge. `what` names the text in messages."""
    try:
        _check_size(text, what)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # libyaml puts the end of a text on a line after its last.
        mark = error.problem_mark
        line = f", line {min(mark.line + 1, len(text.splitlines()))}" if mark else ""
        raise InvalidConfig(f"not valid YAML or JSON: {error.problem}", what + line) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidConfig(f"not valid YAML or JSON: {error}", what) from error


def _check_size(text: str | bytes, what: str) -> None:
    """Refuse YAML that is too long or too deep, before any of it is built."""
    depth = values = 0
    for event in yaml.parse(text, _Loader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise TooLarge(f"it is nested more than {_MAX_DEPTH} deep", what)
        if values > _MAX_YAML_VALUES:
            raise TooLarge(f"YAML may hold {_MAX_YAML_VALUES:,} values; write it as JSON", what)


class _Loader(yaml.CSafeLoader):
    """Reads plain values as YAML 1.2 does: an output named `no` is text, and `1e-3` a number."""

    yaml_implicit_resolvers = {
        first: [pair for pair in pairs if pair[0].endswith((":null", ":merge"))]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases can make a few lines expand to billions of values.
        pending, seen = [node], 0
        while pending:
            seen += 1
            if seen > _MAX_YAML_VALUES:
                raise yaml.YAMLError(f"its aliases make more than {_MAX_YAML_VALUES:,} values")
            inner = pending.pop()
            if isinstance(inner, yaml.MappingNode):
                self._refuse_repeated_keys(inner)
                pending.extend(value for _, value in inner.value)
            elif isinstance(inner, yaml.SequenceNode):
                pending.extend(inner.value)
        return super().construct_document(node)

    def _refuse_repeated_keys(self, node: yaml.MappingNode) -> None:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                problem = f"the key {key.value} is repeated"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            keys.add(str(key.value))


for _tag, _pattern, _first in (
    ("bool", r"true|True|TRUE|false|False|FALSE", "tTfF"),
    ("int", r"[-+]?(0|[1-9][0-9_]*)", "-+0123456789"),
    ("float", r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?", "-+.0123456789"),
):
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), list(_first)
    )
