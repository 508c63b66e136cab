"""Lets a form warn before it saves, and keeps a stale tab from undoing what another saved.

A form that edits stored values carries a record of what its user saw. On saving, that record, what
was typed and what is stored now are merged, as version control merges three texts.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

import msgspec
from django import forms
from django.core.exceptions import BadRequest, ValidationError
from django.utils.text import Truncator

SEEN = "_seen"
GO_AHEAD = "_go_ahead"
_SUBJECT = "_subject"

# A place that both changed, as a path of keys, and the value that is stored there now.
Clash = tuple[tuple[str, ...], Any]


def merge(
    seen: Any, typed: Any, stored: Any, place: tuple[str, ...] = ()
) -> tuple[Any, list[Clash]]:
    """Apply to `stored` the change from `seen` to `typed`. Where both changed, `typed` wins.

    Dicts are merged key by key, with None for a missing key. Elements that another added to the end
    of a list are kept.
    """
    if typed in (seen, stored):
        return stored, []
    if stored == seen:
        return typed, []
    sides = (seen, typed, stored)
    if all(isinstance(side, dict | None) for side in sides):
        seen, typed, stored = (side or {} for side in sides)
        merged: dict[str, Any] = {}
        clashes = []
        for key in stored | typed:
            value, more = merge(seen.get(key), typed.get(key), stored.get(key), (*place, key))
            merged |= {} if value is None else {key: value}
            clashes += more
        return merged, clashes
    if all(isinstance(side, list | None) for side in sides):
        before, mine, now = (side or [] for side in sides)
        if now[: len(before)] == before:
            return mine + [added for added in now[len(before) :] if added not in mine], []
    return typed, [(place, stored)]


class Warns(forms.BaseForm):
    """A form that saves something doubtful only once its user has read why, and ticked a box.

    parts/form_state.html shows the warnings and the box.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def warn_of_clash(self, what: str, stored: str) -> None:
        """Warn that someone has changed `what` too, to `stored`."""
        now = f"“{Truncator(stored).chars(300)}”" if stored else "empty"
        self.warn(
            f"{what} was changed while this page was open, and is now {now}. "
            "Going ahead replaces that with what you typed."
        )

    @property
    def warnings_digest(self) -> str:
        """The box's value, so that a tick does not cover a warning that was not shown."""
        return hashlib.sha256(json.dumps(self.warnings).encode()).hexdigest()[:16]

    @property
    def goes_ahead(self) -> bool:
        return not self.warnings or self.data.get(GO_AHEAD) == self.warnings_digest

    def is_valid(self) -> bool:
        return super().is_valid() and self.goes_ahead


class Edits(Warns):
    """A form whose `initial` is what is stored now, and which keeps what others saved meanwhile.

    In `cleaned_data`, a field that the user left alone has its stored value. A field that both
    changed gets a warning. A field with a method `split(text) -> dict`, and a choice of several,
    are merged entry by entry.

    Where one address may edit different things, set `subject` to a name for the thing, or to "" if
    there is none yet. A post that was made for another subject, or for none, is taken as typed.
    """

    subject = "the row"

    def seen(self) -> str:
        """Return the record of what the user saw. A refused form keeps the one that it sent."""
        return str(self.data.get(SEEN) or json.dumps({_SUBJECT: [self.subject]} | self._stored()))

    @property
    def changes(self) -> dict[str, Any]:
        """The cleaned values that differ from the stored ones."""
        return {name: self.cleaned_data[name] for name in self.changed_data}

    def full_clean(self) -> None:
        sent, self.warnings = self.data, []
        if self.is_bound:
            self.data = self._merged()
            stored = self._stored()
            self.changed_data = [
                name for name in stored if self._typed(name, stored[name]) != stored[name]
            ]
        super().full_clean()
        self.data = sent

    def _merged(self) -> Any:
        try:
            seen = msgspec.json.decode(self.seen(), type=dict[str, tuple[str, ...]])
        except msgspec.DecodeError:
            raise BadRequest("the form's record of what it showed is damaged") from None
        if not self.subject or seen.get(_SUBJECT) != (self.subject,):
            return self.data
        data = self.data.copy()  # type: ignore[attr-defined]
        for name, stored in self._stored().items():
            if seen.get(name, stored) != stored:
                bound = self[name]
                texts = self._merge_field(bound, seen[name], self._typed(name, seen[name]), stored)
                if endings := getattr(_widget(bound), "widgets_names", None):
                    for ending, text in zip(endings, texts, strict=False):
                        data[bound.html_name + ending] = text
                else:
                    data.setlist(bound.html_name, list(texts))
        return data

    def _merge_field(self, bound: forms.BoundField, *sides: Any) -> tuple[str, ...]:
        if isinstance(_widget(bound), forms.SelectMultiple):
            seen, typed, latest = map(set, sides)
            return tuple((latest - (seen - typed)) | (typed - seen))
        if split := getattr(bound.field, "split", None):
            entries, clashes = merge(*(split("".join(side)) for side in sides))
            texts = (bound.field.prepare_value(entries),)
        else:
            texts, clashes = merge(*sides)
        for place, stored in clashes:
            now = " ".join(stored) if isinstance(stored, tuple) else stored or ""
            self.warn_of_clash(": ".join([str(bound.label), *place]), now)
        return texts

    def _stored(self) -> dict[str, tuple[str, ...]]:
        return {
            bound.name: _texts(_widget(bound), bound.field.prepare_value(bound.initial))
            for bound in self
            if not bound.field.disabled and not isinstance(bound.field, forms.FileField)
        }

    def _typed(self, name: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        """Return a field's text, or `usual` if that means the same: browsers respell a time."""
        field, widget = self.fields[name], _widget(self[name])
        typed = _texts(widget, self[name].data)
        if isinstance(widget, forms.TextInput) and len(usual) == 1:
            with suppress(ValidationError):
                if field.to_python(typed[0]) == field.to_python(usual[0]):
                    return usual
        return typed


def _widget(bound: forms.BoundField) -> Any:
    # The admin wraps the widget of a relation, to put links beside it.
    return getattr(bound.field.widget, "widget", bound.field.widget)


def _texts(widget: Any, value: Any) -> tuple[str, ...]:
    """Return what a browser sends for a widget that shows `value`."""
    if isinstance(widget, forms.MultiWidget):
        parts: Any = value if isinstance(value, list) else widget.decompress(value)
        return tuple("".join(_texts(*pair)) for pair in zip(widget.widgets, parts, strict=True))
    if isinstance(widget, forms.CheckboxInput):
        return ("on",) if widget.check_test(value) else ()
    shown = widget.format_value(value)
    if isinstance(shown, list):
        return tuple(sorted(shown))
    return ((shown or "").replace("\r\n", "\n"),)
