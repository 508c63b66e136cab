"""Shows a version's whole config as a form, and reads the changes back."""

import json
from collections.abc import Mapping
from typing import Any

from django import forms
from django.core.exceptions import BadRequest
from django.http import QueryDict
from msgspec import Struct

from batchline.core.config.environment import PYTHONS, EnvironmentConfig
from batchline.core.config.options import to_data
from batchline.core.config.runtime_kinds import RUNTIME_KINDS
from batchline.core.config.version_config import (
    DEFAULT_TIMEOUT_MS,
    Batching,
    Choice,
    LogConfig,
    VersionConfig,
    parse_config,
    read_config,
)
from batchline.core.data.batchifiers import BATCHIFIERS
from batchline.core.data.signature import Signature
from batchline.core.errors import BatchlineError
from batchline.translators import SHIPPED, option_types
from registry.admin.edit_forms import SEEN, Warns, merge
from registry.admin.forms import PageForm
from registry.admin.option_fields import label_of
from registry.admin.option_forms import Data, FormLayout, OptionsForm, Places

LAYOUT = FormLayout(
    help={
        "signature.inputs": "One item, without the batch axis. In a shape, -1 is any length and "
        "[] is a single value. Tensor is the name inside the model, where it differs.",
        "signature.parameters": "Settings that an item may carry beside its inputs.",
        "signature.any_parameters": "Let parameters that are not declared pass unchecked.",
        "batching.max_items": "The most items in one call of the model.",
        "batching.max_delay_ms": "How long an item may wait for others to fill its batch.",
        "batching.concurrency": "How many batches a worker runs at once, each on its own copy of "
        "the model. Left empty, it depends on the runtime.",
        "batching.max_queued_items": "With more items waiting, requests get 503.",
        "batching.max_queued_bytes": "With more bytes waiting, requests get 503.",
        "batching.timeout_ms": "A request's deadline, unless it gives its own. Left empty, it is "
        f"{DEFAULT_TIMEOUT_MS}, or longer for a model that generates text.",
        "batching.across_keys": "Whether one batch may hold the items of several keys. Say yes "
        "only if no item's result can depend on its neighbours.",
        "batching.run_timeout_ms": "A batch that runs longer is stopped.",
        "batching.load_timeout_ms": "A load that takes longer fails.",
        "environment.python": f"{PYTHONS[0]} to {PYTHONS[-1]}.",
        "environment.requirements": "Such as scikit-learn==1.3.2. Anything but an exact release of "
        "a known framework needs trust. Write [] to ignore the list in the files.",
        "pool": "Which workers run it: those started with this --pool.",
        "examples": 'Items as a caller sends them, such as {"x": [5.1, 3.5]}. A new version fails '
        "unless they give the outputs written here.",
        "varying_outputs": "Outputs that a clock or a database changes. A worker with other "
        "packages does not compare them with the recorded ones.",
        "log.percent": "The share of requests whose inputs and outputs are kept.",
        "log.keep_days": "Older rows are removed.",
        "log.exclude": "The names of inputs that are never stored.",
        "translator.options": "The options that its class declares, as YAML or JSON.",
    },
    hidden={"signature.outputs.default", "signature.on_request"},
    usual={
        "signature.inputs": {"name", "datatype", "shape", "min", "max", "default", "optional"},
        "signature.outputs": {"name", "datatype", "shape", "classes"},
    },
)

# The keys of a config that the form shows.
_KEYS = (
    "runtime", "runtime_options", "signature", "translator", "batchifier", "environment",
    "batching", "pool", "examples", "varying_outputs", "log",
)  # fmt: skip


class ChoiceForm:
    """A drop-down of runtimes, translators or batchifiers, with a form for each one's options.

    Where a kind is None, only a worker can check the options, so they are one field of text.
    """

    def __init__(
        self,
        key: str,
        kinds: Mapping[str, type[Struct] | None],
        name: str,
        options: Data,
        post: QueryDict | None,
    ) -> None:
        self.key = key
        kinds = {**kinds, name: kinds.get(name)} if name else kinds
        self._free = {choice for choice, kind in kinds.items() if kind is None}
        self.name = post.get(key, name) if post else name
        form = forms.Form(None if post is None else {key: self.name}, initial={key: name})
        choices = [("", "from the files"), *((choice, choice) for choice in kinds)]
        form.fields[key] = forms.Field(required=False, widget=forms.Select(choices=choices))
        self.select = form[key]
        self.forms = {}
        for choice, kind in kinds.items():
            value = options if choice == name else {}
            self.forms[choice] = OptionsForm(
                kind or Choice,
                value if kind else {"options": value or None},
                post,
                path=("runtime_options" if key == "runtime" else f"{key}.options") if kind else key,
                layout=LAYOUT,
                prefix=f"{key}-{choice}",
                only=None if kind else ["options"],
            )

    def read(self, places: Places) -> Data | None:
        """Return the chosen name and its options, or None if nothing is chosen."""
        places[self.key] = self.select
        options = self.forms[self.name].read(places) if self.name in self.forms else {}
        if self.name in self._free:
            options = options.get("options") or {}
        chosen = {"name": self.name} | ({"options": options} if options else {})
        return chosen if self.name else None


class ConfigForm:
    """The form of a version's config, made of one smaller form for each part.

    A post is read against `shown`, the config that its page showed, which may not be `config` now.
    """

    def __init__(self, config: VersionConfig, post: QueryDict | None) -> None:
        self.seen = json.dumps(_in_form(config))
        if post and post.get(SEEN, self.seen) != self.seen:
            self.seen = str(post[SEEN])
            try:
                config = read_config(self.seen)
            except BatchlineError as error:
                raise BadRequest("the form's record of what it showed is damaged") from error
        self._old = old = _in_form(config)
        self.shown = parse_config(old)
        # The parts that hold a setting, and so are not folded away.
        self.filled = set(old)
        self._places: Places = {}

        def part(kind: type[Struct], path: str) -> OptionsForm:
            return OptionsForm(kind, old.get(path, {}), post, path=path, layout=LAYOUT)

        def choice(key: str, kinds: Mapping[str, type[Struct] | None]) -> ChoiceForm:
            chosen = old.get(key, {})
            return ChoiceForm(key, kinds, chosen.get("name", ""), chosen.get("options", {}), post)

        runtimes = {name: kind.options for name, kind in RUNTIME_KINDS.items()}
        runtime_options = old.get("runtime_options", {})
        self.runtime = ChoiceForm("runtime", runtimes, config.runtime or "", runtime_options, post)
        self.translator = choice("translator", {**option_types(), SHIPPED: None})
        self.batchifier = choice("batchifier", {n: kind.Options for n, kind in BATCHIFIERS.items()})
        self.signature = part(Signature, "signature")
        self.environment = part(EnvironmentConfig, "environment")
        self.batching = part(Batching, "batching")
        self.log = part(LogConfig, "log")
        self.pool, self.examples, self.varying_outputs = (
            OptionsForm(VersionConfig, old, post, path="", layout=LAYOUT, only=[key])
            for key in ("pool", "examples", "varying_outputs")
        )

    def changes(self) -> Data:
        """Return what the user changed, as `edit_version` takes it."""
        return _differences(self._old, self._read())

    def whole(self) -> Data:
        """Return the changes that turn any config into the one in the form."""
        typed = self._read()
        batching = dict.fromkeys(Batching.__struct_fields__) | typed.get("batching", {})
        return _with_whole_log(dict.fromkeys(_KEYS) | typed | {"batching": batching})

    def changes_to(self, stored: VersionConfig, form: Warns) -> Data:
        """Return the user's changes, merged with others' since. `form` warns where they clash."""
        now = _in_form(stored)
        merged, clashes = merge(self._old, self._read(), now)
        for place, value in clashes:
            text = "" if value is None else json.dumps(value, ensure_ascii=False)
            form.warn_of_clash(": ".join(map(label_of, place)), text)
        return _differences(now, merged)

    def _read(self) -> Data:
        places = self._places
        runtime = self.runtime.read(places) or {}
        new: dict[str, Any] = {
            "runtime": runtime.get("name"),
            "runtime_options": runtime.get("options"),
            "signature": self.signature.read(places) or None,
            "translator": self.translator.read(places),
            "batchifier": self.batchifier.read(places),
            "environment": self.environment.read(places) or None,
            "pool": self.pool.read(places).get("pool"),
            "examples": self.examples.read(places).get("examples"),
            "varying_outputs": self.varying_outputs.read(places).get("varying_outputs"),
            "batching": self.batching.read(places),
            "log": self.log.read(places),
        }
        return {key: value for key, value in new.items() if value}

    def refuse(self, error: BatchlineError, form: PageForm) -> None:
        """Show an error on the page's form, and beside its field or the first field of its row."""
        path = error.path or ""
        within = [
            p for p in self._places if path == p or path.startswith((f"{p}.", f"{p}[", f"{p},"))
        ]
        row = [place for place in self._places if path.endswith("]") and place.startswith(path)]
        if place := next(iter(row), max(within, key=len, default=None)):
            field = self._places[place]
            field.form.add_error(field.name, error.message)
            form.add_error(None, f"{field.label}: {error.message}")
        else:
            form.refuse(error)


def _in_form(config: VersionConfig) -> Data:
    data = to_data(config)
    if config.log and not config.log.exclude:
        del data["log"]["exclude"]
    return {key: value for key, value in data.items() if key in _KEYS and value}


def _with_whole_log(changes: Data) -> Data:
    """Reset the log's keys that are missing, which an edit would otherwise leave as they are."""
    log = changes.get("log")
    return changes | {"log": dict.fromkeys(LogConfig.__struct_fields__) | log} if log else changes


def _differences(old: Data, new: Data) -> Data:
    """Return the keys that differ, with None for a missing one. `batching` is compared by key."""

    def differing(old: Data, new: Data) -> Data:
        return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}

    batching = differing(old.get("batching", {}), new.get("batching", {}))
    return _with_whole_log(differing(old, new) | {"batching": batching})
