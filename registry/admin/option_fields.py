"""Makes a form field for each field of an Options struct, according to its type.

Every field holds text, and an empty one stands for the option's default. msgspec checks the value
later, so the form refuses exactly the values that a config file may not have.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from django import forms
from msgspec import inspect

from batchline.core.config.version_config import read_yaml

LISTS = (inspect.VarTupleType, inspect.ListType, inspect.SetType, inspect.FrozenSetType)
_NUMBERS = (inspect.IntType, inspect.FloatType)


class OptionField(forms.Field):
    """A form field for any value, written as YAML or JSON. Subclasses have simpler spellings."""

    def show(self, value: Any) -> str:
        """Return the text that stands for `value` in the form."""
        return "" if value is None else json.dumps(value, ensure_ascii=False)

    def read(self, text: str, path: str) -> Any:
        """Parse the user's text. `path` is the option's place in the config, for errors."""
        return read_yaml(text, path)


class _PlainTextField(OptionField):
    def show(self, value: Any) -> str:
        return "" if value is None else str(value)

    def read(self, text: str, path: str) -> Any:
        return text


class _LinesField(OptionField):
    def show(self, value: Any) -> str:
        return "" if value is None else "\n".join(value) or "[]"

    def read(self, text: str, path: str) -> Any:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        return [] if lines == ["[]"] else lines


class _List(OptionField):
    def read(self, text: str, path: str) -> Any:
        return read_yaml(text if text.lstrip().startswith("[") else f"[{text}]", path)


class _Select(OptionField):
    def __init__(self, values: Mapping[str, Any], default: Any, **options: Any) -> None:
        self.values = values
        blank = "" if default is msgspec.NODEFAULT else f"default: {self.show(default) or 'auto'}"
        choices = [("", blank), *((text, text) for text in values)]
        super().__init__(widget=forms.Select(choices=choices), **options)

    def show(self, value: Any) -> str:
        return next((text for text, known in self.values.items() if known == value), "")

    def read(self, text: str, path: str) -> Any:
        return self.values.get(text, text)


class _Tick(forms.CheckboxInput):
    def value_from_datadict(self, data: Mapping[str, Any], files: Any, name: str) -> Any:
        return "true" if name in data else ""


class _Flag(OptionField):
    widget = _Tick

    def show(self, value: Any) -> str:
        return "true" if value else ""


def alternatives(kind: inspect.Type) -> list[inspect.Type]:
    """Return the types that a value may have, other than None."""
    if isinstance(kind, inspect.Metadata):
        return alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [inner for member in kind.types for inner in alternatives(member)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def element_types(kind: inspect.Type) -> list[inspect.Type]:
    """Return the types of a list's elements, or an empty list if `kind` is not a list."""
    kinds = alternatives(kind)
    return (
        alternatives(kinds[0].item_type) if len(kinds) == 1 and isinstance(kinds[0], LISTS) else []
    )


def label_of(name: str) -> str:
    words = name.removesuffix("_ms").replace("_", " ").capitalize()
    return f"{words} (ms)" if name.endswith("_ms") else words


def description_of(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.Metadata):
        return str((kind.extra_json_schema or {}).get("description") or description_of(kind.type))
    members = kind.types if isinstance(kind, inspect.UnionType) else ()
    return next(filter(None, map(description_of, members)), "")


def option_field(field: inspect.Field, in_table: bool) -> OptionField:
    """Return the form field that suits a struct field's type."""
    options: dict[str, Any] = {
        "label": label_of(field.encode_name),
        "help_text": description_of(field.type),
        "required": False,
    }
    kinds, elements = alternatives(field.type), element_types(field.type)
    only = kinds[0] if len(kinds) == 1 else None
    if isinstance(only, inspect.BoolType):
        if in_table and field.default is False:
            return _Flag(**options)
        return _Select({"yes": True, "no": False}, field.default, **options)
    if isinstance(only, inspect.LiteralType):
        return _Select({str(value): value for value in only.values}, field.default, **options)
    made: OptionField
    if isinstance(only, inspect.StrType):
        made = _PlainTextField(**options)
    elif elements and all(isinstance(element, inspect.StrType) for element in elements):
        made = _LinesField(widget=forms.Textarea({"rows": 2 if in_table else 3}), **options)
        made.widget.attrs["placeholder"] = "one a line"
    elif elements:
        made = _List(**options)
    elif isinstance(only, inspect.DictType | inspect.StructType):
        made = OptionField(widget=forms.Textarea({"rows": 2, "class": "code"}), **options)
    else:
        made = OptionField(**options)
        if all(isinstance(kind, _NUMBERS) for kind in kinds):
            made.widget.attrs["class"] = "number"
    if field.default not in (msgspec.NODEFAULT, msgspec.UNSET, None, ()):
        made.widget.attrs["placeholder"] = made.show(msgspec.to_builtins(field.default))
    return made
