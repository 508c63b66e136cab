"""Builds a form from a signature. It only parses what was typed; `submit` does the checking."""

import base64
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from django import forms
from django.conf import settings
from django.core.files.uploadedfile import UploadedFile

from batchline.codecs.tensors import json_sizes
from batchline.core.config.options import error_text
from batchline.core.config.version_config import Example
from batchline.core.data.checks import listed
from batchline.core.data.generation import generates
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import TEXTS
from batchline.core.data.transcription import AUDIO, AUDIO_SUFFIXES
from batchline.core.errors import InvalidInput
from inference.try_it.drawing import Figure, Values, draw
from inference.try_it.pasted_row import read_row

_MAX_FILLED = 2**20
_BOOLEANS = ("true", "false")


@dataclass
class FormItem:
    """The item that the form holds, as JSON values. `files` names each uploaded input's file."""

    inputs: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    # The inputs of further items, which share the parameters.
    others: list[dict[str, Any]] = field(default_factory=list)

    @property
    def all_inputs(self) -> list[dict[str, Any]]:
        return [self.inputs, *self.others]

    @property
    def body(self) -> dict[str, Any]:
        parameters = {"parameters": self.parameters} if self.parameters else {}
        return {"items": [{"inputs": inputs} for inputs in self.all_inputs], **parameters}


class TryForm(forms.Form):
    """A form with a field for each input and parameter, filled in from an example.

    Fields are named by position, since a tensor's name may be any text. An empty field shows what
    `hint` has for it.
    """

    use_required_attribute = False
    # What a form for one use of a model is called, and what its button says.
    task = ""
    verb = "Run"

    def __init__(
        self, signature: Signature, example: Example | None, *sent: Any, hint: Example | None = None
    ) -> None:
        super().__init__(*sent)
        self.signature = signature
        self.example = example or Example({})
        self._hint = hint
        self.add_inputs()
        given = dict(self.example.parameters)
        for index, parameter in enumerate(signature.parameters):
            value = given.pop(parameter.name, None)
            self.fields[f"parameter-{index}"] = _parameter_field(parameter, value)
        if signature.any_parameters:
            self.fields["parameter-others"] = text_field(
                "Other parameters" if signature.parameters else "Parameters",
                "parameters",
                text_box(2, "code"),
                _text(given or None),
                'A JSON object, such as {"name": 1}.',
            )

    def add_inputs(self) -> None:
        for index, spec in enumerate(self.signature.inputs):
            value = self.example.inputs.get(spec.name)
            made = self.fields[f"input-{index}"] = _input_field(spec, value, self.is_row)
            if self._hint and spec.required and not (spec.nullable or _is_file(spec)):
                shown = _text(self._hint.inputs.get(spec.name), not spec.shape)[:200]
                made.widget.attrs.setdefault("placeholder", shown)

    @property
    def is_row(self) -> bool:
        """Return whether the inputs look like the cells of a table's row."""
        inputs = self.signature.inputs
        return len(inputs) > 2 and all(not s.shape and s.datatype != "BYTES" for s in inputs)

    def input_fields(self) -> list[forms.BoundField]:
        return [bound for bound in self if bound.name.startswith("input-")]

    def parameter_fields(self) -> list[forms.BoundField]:
        return [bound for bound in self if bound.name.startswith("parameter-")]

    @property
    def row_inputs(self) -> tuple[TensorSpec, ...]:
        """Return the inputs that a pasted row fills: several single values, or one vector."""
        inputs = self.signature.inputs
        cells = self.is_row or (len(inputs) == 2 and not any(s.shape for s in inputs))
        special = self.task or generates(self.signature)
        usable = not special and all(s.datatype != "BYTES" for s in inputs)
        return inputs if usable and (cells or [len(s.shape) for s in inputs] == [1]) else ()

    def from_row(self, text: str) -> dict[str, str]:
        """Return the text of each field that a pasted row fills, or raise InvalidInput."""
        if not (specs := self.row_inputs):
            raise InvalidInput("this version does not take a table's row")
        if specs[0].shape:
            return {"input-0": _text(_vector(text, specs[0]))}
        return {f"input-{index}": cell for index, cell in enumerate(read_row(text, specs, ""))}

    def read(self) -> FormItem:
        """Return the item that was typed, or raise InvalidInput."""
        typed = self.read_inputs()
        if text := self.typed("parameter-others").strip():
            typed.parameters = decode_json(text, "parameters", dict[str, Any])
        for index, parameter in enumerate(self.signature.parameters):
            if text := self.typed(f"parameter-{index}"):
                typed.parameters[parameter.name] = _parameter(parameter, text)
        return typed

    def read_inputs(self) -> FormItem:
        """Return the item without its parameters.

        An empty field is null if its input is nullable, and empty text if its input is a required
        string. Any other empty field is left out.
        """
        typed = FormItem()
        for index, spec in enumerate(self.signature.inputs):
            name = f"input-{index}"
            text = self.typed(name)
            if upload := self.files.get(name):
                typed.inputs[spec.name] = _encoded(upload)
                typed.files[spec.name] = upload.name or "file"
            elif _is_file(spec):
                if spec.name in self.example.inputs:
                    typed.inputs[spec.name] = self.example.inputs[spec.name]
            elif spec.nullable and not text.strip() and text not in spec.not_missing:
                typed.inputs[spec.name] = None
            elif spec.datatype == "STRING" and not spec.shape:
                if text or spec.required:
                    typed.inputs[spec.name] = text
            elif spec.datatype == "DATETIME" and not spec.shape and text.strip():
                typed.inputs[spec.name] = text.strip()
            elif len(spec.shape) == 1 and text.strip()[:1] not in ("", "["):
                typed.inputs[spec.name] = _vector(text, spec)
            elif text.strip():
                typed.inputs[spec.name] = (
                    decode_json(text, spec.name) if spec.shape else _scalar(text)
                )
        return typed

    def figures(self, signature: Signature, typed: FormItem, outputs: list[Values]) -> list[Figure]:
        """Return the figures that show the items' outputs, by the signature that answered."""
        return draw(signature, typed.inputs, outputs[0])

    def turns(self, outputs: Values | None) -> Values | None:
        """Return a chat's turns to show and those to keep, before or after its answer."""
        return None

    def typed(self, name: str) -> str:
        # A browser sends each line break as CR LF.
        return str(self.data.get(name, "")).replace("\r\n", "\n")


def _is_file(spec: TensorSpec) -> bool:
    return spec.datatype == "BYTES" and not spec.shape


def text_field(label: str, path: str, widget: forms.Widget, initial: str, hint: str) -> forms.Field:
    # The page marks the field whose path an error names.
    widget.attrs["data-path"] = path
    return forms.Field(label=label, widget=widget, initial=initial, help_text=hint, required=False)


def text_box(rows: int, kind: str = "") -> forms.Widget:
    return forms.Textarea({"rows": rows, "class": kind, "spellcheck": "false"})


def _select(choices: tuple[str, ...], default: object) -> forms.Widget:
    unset = "" if default is None else f"Default: {_text(default, True)}"
    return forms.Select(choices=[("", unset), *((choice, choice) for choice in choices)])


def _input_field(spec: TensorSpec, value: object, in_row: bool) -> forms.Field:
    notes = [f"{spec.datatype} {list(spec.shape)}" if spec.shape else spec.datatype]
    notes += _bounds(spec) + ([] if spec.required else ["optional"])
    notes += ["empty if missing"] if spec.nullable else []
    notes += [f"in the order {listed(spec.columns)}"] if spec.columns else []
    notes += [f"such as {listed(spec.categories)}"] if spec.categories else []
    notes += ["as 2024-03-01 or 2024-03-01T10:00:00"] if spec.datatype == "DATETIME" else []
    notes += [f"in {spec.zone} unless it has an offset"] if spec.zone else []
    if _is_file(spec):
        accepted = {"accept": ",".join(("audio/*", *AUDIO_SUFFIXES))} if spec == AUDIO else {}
        widget: forms.Widget = forms.FileInput(accepted)
        notes += ["the example's file is sent unless you choose another"] if value else []
        value = None
    elif spec.shape:
        widget = text_box(2 if 0 < math.prod(spec.shape) <= 16 else 5, "code")
        notes.append("as JSON or a CSV row" if len(spec.shape) == 1 else "as JSON")
        if (spec.name, spec.shape) == ("messages", (-1, 2)):
            widget.attrs["placeholder"] = '[["system", "Be brief."], ["user", "Hello!"]]'
        if spec.datatype not in TEXTS and abs(math.prod(spec.shape)) <= _MAX_FILLED:
            fill = {key: getattr(spec, key) for key in ("datatype", "shape", "min", "max")}
            widget.attrs["data-fill"] = json.dumps(fill)
    elif spec.datatype == "BOOL":
        widget = _select(_BOOLEANS, spec.default)
    elif spec.datatype == "STRING" and not in_row:
        widget = text_box(5)
    else:
        widget = forms.TextInput({"class": "" if spec.datatype in TEXTS else "number"})
    if spec.default is not None:
        widget.attrs["placeholder"] = _text(spec.default, not spec.shape)[:200]
    made = text_field(spec.name, spec.name, widget, _text(value, not spec.shape), ", ".join(notes))
    made.required = spec.required and not spec.nullable
    return made


def _parameter_field(spec: ParameterSpec, value: object) -> forms.Field:
    notes = [spec.description, ", ".join(_bounds(spec)).capitalize()]
    if spec.type == "json":
        widget = text_box(2, "code")
    elif spec.type == "strings":
        widget = text_box(2)
        value = "\n".join(value) if isinstance(value, list) else value
        notes.append("One on each line")
    elif spec.type == "boolean" or spec.choices:
        widget = _select(spec.choices or _BOOLEANS, spec.default)
    else:
        widget = forms.TextInput({"class": "" if spec.type == "string" else "number"})
        widget.attrs["placeholder"] = _text(spec.default, True)
    hint = " ".join(f"{note.rstrip('.')}." for note in notes if note)
    return text_field(spec.name, f"parameters.{spec.name}", widget, _text(value, True), hint)


def _bounds(spec: TensorSpec | ParameterSpec) -> list[str]:
    named = (("at least", spec.min), ("at most", spec.max))
    return [f"{words} {bound}" for words, bound in named if bound is not None]


def _text(value: object, bare: bool = False) -> str:
    if value is None:
        return ""
    return value if bare and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _encoded(upload: "UploadedFile[Any]") -> dict[str, str]:
    settings.BATCHLINE_LIMITS.check_body((upload.size or 0) * 4 // 3)
    return {"b64": base64.b64encode(upload.read()).decode()}


def decode_json(text: str, path: str, kind: Any = Any) -> Any:
    json_sizes.check_values(text.encode(errors="replace"), settings.BATCHLINE_LIMITS)
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        syntax = "" if isinstance(error, msgspec.ValidationError) else "this is not valid JSON: "
        raise InvalidInput(syntax + error_text(error), path) from None


def _vector(text: str, spec: TensorSpec) -> list[object]:
    cells = read_row(text, [spec], spec.name)
    if spec.datatype in TEXTS:
        return [*cells]
    return [_scalar(cell) if cell else None for cell in cells]


def _scalar(text: str) -> object:
    """Parse a number or a boolean. Other text stays text, which the checks accept for NaN."""
    text = text.strip()
    if text in _BOOLEANS:
        return text == "true"
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return text


def _parameter(spec: ParameterSpec, text: str) -> object:
    if spec.type == "strings":
        return [line for line in text.split("\n") if line]
    if spec.type == "json":
        return decode_json(text, f"parameters.{spec.name}")
    return text if spec.type == "string" else _scalar(text)
