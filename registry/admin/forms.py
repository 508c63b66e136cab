"""Defines the admin's forms that have fixed fields.

They only parse text. The registry's functions enforce the rules.
"""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from difflib import get_close_matches
from typing import Any

from django import forms
from django.conf import settings
from django.forms.utils import pretty_name
from django.utils import timezone

from batchline.client.example.files import READING_OPTIONS
from batchline.core.errors import BatchlineError
from batchline.core.metadata import parse_metric, parse_param, plain_metadata, write_value
from batchline.core.names import NAME_RULE
from registry.admin.edit_forms import Edits, Warns
from registry.admin.team_fields import add_key_team_field, add_team_field
from registry.auth.keys import DEFAULT_GRACE_HOURS
from registry.models import ApiKey, RegisteredModel
from registry.models.fields import validate_name
from registry.teams.ownership import keys_that_lose
from registry.teams.reach import EVERYTHING, Reach
from registry.versions.tags import parse_tags
from registry.versions.uploads import Upload

# How a message names an option for the CLI or the API. A command in backticks is passed over.
_OPTION = re.compile(
    r"(?:(?:the option )?`(\w+)`|(?<![\w-])--([a-z-]+)|^(\w+)(?=:)|`[^`]*`)"
    r"(?:, `\w+` in the API,? or .+? in the admin)?"
)


def with_labels(message: str, fields: Mapping[str, forms.Field]) -> str:
    """Call each option that a message names by the label of its field, if one is shown."""

    def label(match: re.Match[str]) -> str:
        name = (match[1] or match[2] or match[3] or "").replace("-", "_")
        field = fields.get(name)
        if field is None or field.widget.is_hidden:
            return match[0]
        return f"“{field.label or pretty_name(name)}”"

    return _OPTION.sub(label, message)


class PageForm(Warns, forms.Form):
    """A form that can warn, and can show the errors that the registry's functions raise."""

    def refuse(self, error: BatchlineError) -> None:
        """Show an error beside the field that it names, or else above the form."""
        named = error.path in self.fields
        message = with_labels(error.message if named else str(error), self.fields)
        self.add_error(error.path if named else None, message)


class EditForm(Edits, PageForm):
    """A form that edits stored values. Give them as `initial`, and save only its `changes`."""


class _FilesInput(forms.FileInput):
    allow_multiple_selected = True


class _Files(forms.FileField):
    widget = _FilesInput

    def clean(self, data: Any, initial: Any = None) -> list[Upload]:
        return [forms.FileField.clean(self, file) for file in data]


class TrustForm(PageForm):
    """Asks whether the user trusts the code in a version's files."""

    trust_code = forms.BooleanField(
        label="Trust its code",
        required=False,
        help_text="Python files, pickles and some other formats run code on the workers when "
        "they are loaded. Tick this only if you trust where the files came from.",
    )


class ReadingFields(forms.Form):
    """Asks how to read an uploaded table."""

    sheet = forms.CharField(required=False, help_text="If several of a workbook's have data.")
    encoding = forms.CharField(required=False, help_text="If it is not UTF-8, such as cp1252.")
    decimal = forms.ChoiceField(
        required=False, choices=[("", "detect"), (".", "point: 1.5"), (",", "comma: 1,5")]
    )
    date_order = forms.ChoiceField(
        required=False,
        choices=[
            ("", "detect"),
            ("dmy", "day first"),
            ("mdy", "month first"),
            ("ymd", "year first"),
        ],
    )


class UploadForm(ReadingFields, TrustForm):
    """Asks for a new version's model name, its files or source, and an optional config file."""

    name = forms.CharField(
        validators=[validate_name],
        help_text=f"A new name starts a model; a known one gets its next version. Use {NAME_RULE}.",
        widget=forms.TextInput({"autofocus": True, "autocomplete": "off"}),
    )
    file = _Files(
        label="Files",
        required=False,
        allow_empty_file=True,
        help_text="A model such as model.onnx, with any files it needs, or one zip or tar archive.",
    )
    source = forms.CharField(
        label="Or a source",
        required=False,
        widget=forms.TextInput({"placeholder": "hf:org/repo[@revision], or a URL"}),
        help_text="A Hugging Face repository, or the URL of a model on another server. Among GGUF "
        "files, hf:org/repo:Q4_K_M chooses the quantization.",
    )
    config = forms.FileField(
        label="Config file",
        required=False,
        allow_empty_file=True,
        help_text="Optional, YAML or JSON. Its keys replace the settings below, except those that "
        "you change.",
    )
    example = forms.FileField(
        required=False,
        help_text="Optional. Some or all of the training data, as CSV, Excel or Parquet. It gives "
        "the signature, and some rows to try the model on.",
    )
    keep_no_rows = forms.BooleanField(
        required=False,
        help_text="Take only names and types from it. Otherwise a few rows and statistics are "
        "kept, for those who may change the version.",
    )
    field_order = ["name", "file", "source", "example", "config", "trust_code", "keep_no_rows"]
    # These are folded away, under the others.
    example_options = ("keep_no_rows", *READING_OPTIONS)

    def __init__(self, *args: Any, may_trust_code: bool, reach: Reach, **options: Any) -> None:
        super().__init__(*args, **options)
        unchosen = "No team" if reach.all_teams else "Choose one"
        add_team_field(self, reach, unchosen, "Only for a new model. A known one keeps its team.")
        self.order_fields(["name", "team"])
        self.fields["source"].help_text += (
            " It must lie under one of the addresses in the server's BATCHLINE_ALLOWED_URLS."
            if settings.BATCHLINE_ALLOWED_URLS
            else " This server allows none, until it is started with BATCHLINE_ALLOWED_URLS."
        )
        if not may_trust_code:
            self.fields["trust_code"].widget = forms.HiddenInput()


class _Tags(forms.Field):
    widget = forms.Textarea({"rows": 3, "placeholder": "stage=beta", "class": "code"})

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            # PostgreSQL keeps keys in an order of its own.
            pairs = sorted(value.items())
            return "\n".join(f"{name}={text}" if text else name for name, text in pairs)
        return value

    def split(self, text: str) -> dict[str, str]:
        return parse_tags(text.splitlines())

    def clean(self, value: Any) -> dict[str, str]:
        lines = {line.strip() for line in (value or "").splitlines() if line.strip()}
        for name, count in Counter(line.partition("=")[0].strip() for line in lines).items():
            if count > 1:
                raise forms.ValidationError(f"{name[:80]} is given twice. A tag has one value.")
        return self.split(value or "")


class _Values(forms.Field):
    """A version's "metrics" or "params", as one `name=value` a line."""

    def __init__(self, kind: str, sample: str, help_text: str) -> None:
        widget = forms.Textarea({"rows": 3, "placeholder": sample, "class": "code"})
        super().__init__(required=False, widget=widget, help_text=help_text)
        self._kind = kind

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        lines = (
            v if isinstance(v, _Line) else f"{n}={write_value(v)}" for n, v in sorted(value.items())
        )
        return "\n".join(lines)

    def split(self, text: str) -> dict[str, str]:
        cut = str.rsplit if self._kind == "metrics" else str.split
        return {cut(line, "=", 1)[0].strip(): _Line(line) for line in _lines(text)}

    def clean(self, value: Any) -> dict[str, Any]:
        parse = parse_metric if self._kind == "metrics" else parse_param
        try:
            pairs = [parse(line) for line in _lines(value or "")]
            checked: dict[str, Any] = plain_metadata(**{self._kind: dict(pairs)})[self._kind]  # type: ignore[arg-type]
        except BatchlineError as error:
            name = (error.path or "").partition(".")[2]
            raise forms.ValidationError(
                f"{name}: {error.message}" if name else error.message
            ) from error
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise forms.ValidationError(f"{name[:80]} is given twice. It has one value.")
        return checked


class _Line(str):
    """A line as it was typed, which is kept as it is when two edits are merged."""


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(line.strip() for line in text.splitlines() if line.strip()))


class _Description(forms.CharField):
    def __init__(self, placeholder: str) -> None:
        widget = forms.Textarea({"rows": 4, "placeholder": placeholder})
        super().__init__(required=False, widget=widget)

    def clean(self, value: Any) -> str:
        return str(super().clean(value)).replace("\r\n", "\n")


class TagsForm(EditForm):
    """Edits tags, as one `name=value` a line."""

    tags = _Tags(required=False, help_text="One name=value a line.")


class _Names(forms.Field):
    """A set of names, one a line."""

    widget = forms.Textarea({"rows": 2, "placeholder": "org/repo", "class": "code"})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(sorted(value)) if isinstance(value, list | dict) else value

    def split(self, text: str) -> dict[str, str]:
        return {name: name for name in _lines(text)}

    def clean(self, value: Any) -> list[str]:
        return _lines(value or "")


class ModelAboutForm(TagsForm):
    """Edits a model's description, tags and other names, and where there are teams, its team."""

    description = _Description("What it is for, and who looks after it")
    other_names = _Names(
        required=False,
        help_text="One a line. The routes of OpenAI, Cohere, vLLM and TEI also find it by these.",
    )
    shared_with = _Names(
        required=False,
        widget=forms.Textarea({"rows": 2, "class": "code"}),
        help_text="The teams whose pipelines may call it, one a line. Removing one stops those.",
    )
    field_order = ["description"]

    def __init__(self, *args: Any, model: RegisteredModel, reach: Reach, **options: Any) -> None:
        super().__init__(*args, **options)
        self._model = model
        self.initial["team"] = model.team.name if model.team else ""
        self.initial["shared_with"] = [team.name for team in model.shared_with.all()]
        if reach.all_teams:
            add_team_field(self, reach, "No team", "Only its members and keys reach the model.")
        shared_with = self.fields.pop("shared_with")
        if model.team or "team" in self.fields:
            self.fields["shared_with"] = shared_with

    def clean_team(self) -> str:
        team: str = self.cleaned_data["team"]
        if team == self.initial["team"]:
            return team
        now = f"the team {team}" if team else "everyone"
        self.warn(f"{self._model} goes to {now}, with its jobs, logs, failures and history.")
        if keys := keys_that_lose(self._model, team):
            more = f" and {len(keys) - 10} more" if len(keys) > 10 else ""
            self.warn(f"These keys then get 403 for it: {', '.join(keys[:10])}{more}.")
        if self.initial["shared_with"] and "shared_with" not in self.changed_data:
            self.warn("It is then shared with no other team.")
        return team


class MetadataForm(PageForm):
    """Asks for a version's metrics, params, tags and description."""

    metrics = _Values("metrics", "auc=0.91", "One name=number a line.")
    params = _Values("params", "depth=6", "One name=value a line. A value is JSON, or else text.")
    tags = _Tags(required=False, help_text="One name=value a line.")
    description = _Description("What is new in this version")


class VersionAboutForm(Edits, MetadataForm):
    """Edits a version's metadata, and the version that it was made from."""

    parent = forms.CharField(
        label="Made from",
        required=False,
        widget=forms.TextInput({"placeholder": "base-model@3"}),
        help_text="The version that it was trained or derived from.",
    )


class ModelNamesField(forms.CharField):
    """A list of model names, written with commas or spaces between them."""

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        text = str(super().clean(value))
        names = text.replace(",", " ").split()
        if text and not names:
            raise forms.ValidationError("Name a model, or leave this empty for all models.")
        return names


class ModelNamesForm(PageForm):
    """A form with a ModelNamesField called `models`. It warns of a new name that no model has."""

    reach = EVERYTHING

    def clean_models(self) -> list[str]:
        names: list[str] = self.cleaned_data["models"]
        known = set(
            self.reach.filter(RegisteredModel.objects.values_list("name", flat=True), "name")
        )
        for name in sorted(set(names) - known - set(self.initial.get("models", ())))[:10]:
            validate_name(name)
            close = get_close_matches(name, known, 1)
            guess = f" Did you mean {close[0]}?" if close else ""
            self.warn(f"No model is named {name}. It will count once one is.{guess}")
        return names


class _KeyLimitFields(ModelNamesForm):
    models = ModelNamesField(
        required=False,
        widget=forms.TextInput({"placeholder": "all models"}),
        help_text="The models that it may use, with commas between them.",
    )
    rate = forms.IntegerField(
        required=False,
        widget=forms.TextInput({"placeholder": "no limit", "class": "number"}),
        help_text="Prediction requests a second, over all web processes.",
    )
    expires_at = forms.DateTimeField(
        label="Expires",
        required=False,
        widget=forms.DateTimeInput({"type": "datetime-local", "step": 1}, "%Y-%m-%dT%H:%M:%S"),
        help_text="A date and a time, in UTC. Leave it empty for never.",
    )

    def __init__(self, *args: Any, reach: Reach, key: ApiKey | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.reach = reach
        add_key_team_field(self, reach, key)
        self.order_fields(["name", "scope", "team"])

    def clean_expires_at(self) -> datetime | None:
        time: datetime | None = self.cleaned_data["expires_at"]
        if time and time <= timezone.now() and time != self["expires_at"].initial:
            self.warn(f"{time:%Y-%m-%d %H:%M} UTC is in the past, so the key will not work.")
        return time


class KeyLimitsForm(EditForm, _KeyLimitFields):
    """Edits an API key's team, models, rate and expiry."""


class RotationForm(PageForm):
    """Asks how long a rotated key's old secret stays valid."""

    grace_hours = forms.IntegerField(
        label="Grace, in hours",
        initial=DEFAULT_GRACE_HOURS,
        widget=forms.TextInput({"class": "number"}),
        help_text="How long the old secret goes on working. 0 ends it at once, as after a leak.",
    )


class KeyForm(_KeyLimitFields):
    """Asks for a new API key's name, scope, limits and rights."""

    name = forms.CharField(
        widget=forms.TextInput({"autofocus": True, "autocomplete": "off"}),
        help_text="Who or what will use it.",
    )
    scope = forms.ChoiceField(
        choices=ApiKey.Scope.choices,
        help_text="A manage key can also register versions, move aliases and make keys.",
    )
    signing = forms.BooleanField(
        required=False, help_text="A token for signed EAS requests to exactly one model."
    )
    may_trust_code = forms.BooleanField(
        required=False, help_text="A manage key that may register versions that run code."
    )
    may_approve = forms.BooleanField(
        required=False, help_text="A manage key that may approve other people's moves in your name."
    )
    may_read_log = forms.BooleanField(
        required=False,
        help_text="A manage key that may read the prediction log, and delete from it.",
    )
    field_order = ["name", "scope", "models", "rate", "expires_at"]
