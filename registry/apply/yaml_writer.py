"""Writes plain data as YAML that `read_yaml` reads back unchanged."""

import re
from typing import Any

import yaml


def write_yaml(data: Any) -> bytes:
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    return text.encode()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        """Write a list of plain values, such as a shape, on one line."""
        flat = not any(isinstance(each, dict | list) for each in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only between double quotes does every kind of line end survive.
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
# The reader takes 1e3 for a number, as YAML 1.2 does, so such a text needs quotes too.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+.\d][-+.\d_eE]*\Z"), list("-+.0123456789")
)
