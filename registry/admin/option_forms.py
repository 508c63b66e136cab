"""Builds a form for any Options struct, with a table for each of its lists of structs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from django import forms
from django.http import QueryDict
from msgspec import Struct, inspect

from registry.admin.option_fields import (
    OptionField,
    description_of,
    element_types,
    label_of,
    option_field,
)

Data = dict[str, Any]
# The form field that each place of a config was read from.
Places = dict[str, forms.BoundField]


@dataclass(frozen=True)
class FormLayout:
    """The help texts and hidden fields of a form, by each field's path in the config."""

    help: Mapping[str, str]
    hidden: Collection[str]
    # For a table with many columns, those that it shows even while they are empty.
    usual: Mapping[str, Collection[str]]


class Fields(forms.Form):
    """A form for the options of one struct. An option that the user left alone keeps its value."""

    def __init__(
        self, options: Mapping[str, OptionField], value: Data, post: QueryDict | None, prefix: str
    ) -> None:
        texts = {name: field.show(value.get(name)) for name, field in options.items()}
        super().__init__(post, initial=texts, prefix=prefix)
        self.fields.update(options)
        self.options, self.value = options, value

    def read(self, path: str, places: Places) -> Data:
        """Return the struct as plain data, and record in `places` the field of each path."""
        data = dict(self.value)
        for name, field in self.options.items():
            bound = places[_join(path, name)] = self[name]
            text = None if bound.data is None else bound.data.replace("\r\n", "\n")
            if text is None or text == self.initial[name]:
                continue
            if text.strip():
                data[name] = field.read(text, _join(path, name))
            else:
                data.pop(name, None)
        return data


class FormTable:
    """A table that edits a list of structs, with a row for each.

    If the list also takes plain names, each name is shown as a row too.
    """

    def __init__(
        self,
        field: inspect.Field,
        values: list[Any],
        post: QueryDict | None,
        prefix: str,
        path: str,
        layout: FormLayout,
    ) -> None:
        self.name, self.prefix, self.values = field.encode_name, prefix, values
        self.label = label_of(self.name)
        self.help = layout.help.get(path) or description_of(field.type)
        kinds = element_types(field.type)
        struct = next(kind for kind in kinds if isinstance(kind, inspect.StructType))
        self.columns = _options(struct.fields, path, layout, in_table=True)
        # Each row sends its key, and the table sends an empty one to show that it was there.
        self._sent = post is not None and f"{prefix}-rows" in post
        self._old = {str(index): value for index, value in enumerate(values)}
        keys = post.getlist(f"{prefix}-rows") if post and self._sent else list(self._old)
        bound = post if self._sent else None
        self.rows = [(key, self._row(key, bound)) for key in dict.fromkeys(keys) if key.isalnum()]
        self.blank = self._row("__key__", None)
        self.folded = [
            name
            for name in self.columns
            if name not in layout.usual.get(path, self.columns)
            and not any(row[name].value() or row.initial[name] for _, row in self.rows)
        ]

    def read(self, path: str, places: Places) -> list[Any]:
        if not self._sent:
            return self.values
        values: list[Any] = []
        for key, row in self.rows:
            data = row.read(f"{path}[{len(values)}]", places)
            if data:
                old = self._old.get(key)
                values.append(old if data == row.value else data)
        return values

    def _row(self, key: str, post: QueryDict | None) -> Fields:
        old = self._old.get(key, {})
        value = old if isinstance(old, dict) else {"name": old}
        return Fields(self.columns, value, post, f"{self.prefix}-{key}")


class OptionsForm:
    """The form of one Options struct: its plain fields and its tables.

    `value` is the struct as plain data, and `path` is its place in the config.
    """

    def __init__(
        self,
        kind: type[Struct],
        value: Data,
        post: QueryDict | None,
        *,
        path: str,
        layout: FormLayout,
        prefix: str = "",
        only: Collection[str] | None = None,
    ) -> None:
        info = inspect.type_info(kind)
        assert isinstance(info, inspect.StructType)
        self.path, prefix = path, prefix or path or "config"
        shown = [field for field in info.fields if only is None or field.encode_name in only]
        self.tables = [
            FormTable(
                field, value.get(name, []), post, f"{prefix}-{name}", _join(path, name), layout
            )
            for field in shown
            if _is_table(field) and _join(path, name := field.encode_name) not in layout.hidden
        ]
        plain = [field for field in shown if not _is_table(field)]
        kept = value if only is None else {name: value[name] for name in only if name in value}
        self.fields = Fields(_options(plain, path, layout, in_table=False), kept, post, prefix)

    @property
    def is_empty(self) -> bool:
        return not self.tables and not self.fields.options

    def read(self, places: Places) -> Data:
        """Return plain data for `parse_options`. Raise InvalidConfig for unreadable text."""
        data = self.fields.read(self.path, places)
        for table in self.tables:
            rows = table.read(_join(self.path, table.name), places)
            if rows:
                data[table.name] = rows
            elif table.values:
                del data[table.name]
        return data


def _options(
    fields: Iterable[inspect.Field], path: str, layout: FormLayout, in_table: bool
) -> dict[str, OptionField]:
    options = {}
    for field in fields:
        place = _join(path, field.encode_name)
        if place not in layout.hidden:
            made = options[field.encode_name] = option_field(field, in_table)
            made.help_text = layout.help.get(place, made.help_text)
            if in_table:
                made.widget.attrs["aria-label"] = made.label
    return options


def _is_table(field: inspect.Field) -> bool:
    kinds = element_types(field.type)
    structs = [kind for kind in kinds if isinstance(kind, inspect.StructType)]
    if len(structs) != 1:
        return False
    others = [kind for kind in kinds if kind is not structs[0]]
    named = any(column.encode_name == "name" for column in structs[0].fields)
    return not others or (named and all(isinstance(kind, inspect.StrType) for kind in others))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
