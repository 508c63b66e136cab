"""Converts MLflow's names, tags, metrics and aliases to what batchline can hold."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchline.core.metadata import MAX_DESCRIPTION, MAX_TAG_VALUE, MAX_TAGS, plain_metadata
from batchline.core.names import LIVE, NAME_PATTERN

# The tag that holds a model's name in MLflow.
NAME_TAG = "mlflow.name"
# `live` follows the first of these that MLflow has.
_SERVING = (LIVE, "champion", "production")
# Some room is left for tags that are set in batchline.
_MOST_TAGS = MAX_TAGS - 5

# A model's or a version's metadata, under keys such as `description` and `tags.team`.
Fields = dict[str, Any]
# Is told what could not be carried over as it was.
Note = Callable[[str], object]


def plain_name(name: str, kind: str) -> str:
    """Return a valid name for a `kind`, "model" or "alias": `Churn Model` gives `churn-model`."""
    if re.fullmatch(NAME_PATTERN, name):
        return name
    plain = re.sub(r"[^a-z0-9_]+", "-", _without_accents(name).lower()).strip("-_")
    if not plain[:1].isalpha():
        plain = f"{kind}-{plain}".rstrip("-")
    if len(plain) > 63 or any(c.isalnum() and not c.isascii() for c in _without_accents(name)):
        # What is cut or left out may be all that tells two names apart.
        plain = f"{plain[:54]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return plain


def model_fields(model: Any, note: Note) -> Fields:
    return _fields(model.description, {NAME_TAG: model.name}, model.tags, note)


def version_fields(version: Any, note: Note) -> Fields:
    origin = {
        "mlflow.version": version.version,
        "mlflow.run_id": version.run_id,
        "mlflow.stage": version.current_stage != "None" and version.current_stage,
    }
    return _fields(version.description, origin, version.tags, note)


def run_fields(metrics: Mapping[str, float], params: Mapping[str, str], note: Note) -> Fields:
    # MLflow's SQL stores keep infinity as the largest float.
    odd = [name for name, v in metrics.items() if math.isnan(v) or abs(v) >= 1.7976931348623157e308]
    if odd:
        note(f"left out the metrics that are not finite: {', '.join(sorted(odd))}")
    return flatten(
        plain_metadata(
            metrics={name.strip(): value for name, value in metrics.items() if name not in odd},
            params={name.strip(): value for name, value in params.items()},
        )
    )


def flatten(row: Mapping[str, Any]) -> Fields:
    """Return the metadata of a model or a version, given as the management API describes it."""
    fields = {"description": row["description"]} if row["description"] else {}
    for kind in ("tags", "metrics", "params"):
        fields |= {f"{kind}.{name}": value for name, value in row.get(kind, {}).items()}
    return fields


def as_edit(changes: Fields) -> dict[str, Any]:
    """Return changed fields, with None for a removed one, as the arguments of an edit."""
    edit: dict[str, Any] = {}
    for key, value in changes.items():
        kind, _, name = key.partition(".")
        if kind == "description":
            edit[kind] = value or ""
        elif kind == "params" and value is None:
            edit.setdefault("remove_params", []).append(name)
        else:
            edit.setdefault(kind, {})[name] = value
    return edit


def aliases(model: Any, versions: Sequence[Any], note: Note) -> dict[str, int]:
    """Return the aliases that a model should have, each with its version's number in MLflow.

    A stage is an alias of its newest version, unless MLflow has an alias of that name.
    """
    named: dict[str, int] = {}
    # A name that needs no change comes first.
    for name in sorted(model.aliases, key=lambda name: (plain_name(name, "alias") != name, name)):
        if (plain := plain_name(name, "alias")) in named:
            note(f"left out the alias {name}, since another is named {plain}")
        else:
            named[plain] = int(model.aliases[name])
    staged = {
        version.current_stage.lower(): int(version.version)
        for version in versions
        if version.current_stage in ("Staging", "Production")
    }
    wanted = staged | named
    serving = [wanted[name] for name in _SERVING if name in wanted]
    return wanted | ({LIVE: serving[0]} if serving else {})


def _fields(
    description: str | None, origin: Mapping[str, Any], tags: Mapping[str, str], note: Note
) -> Fields:
    if len(description or "") > MAX_DESCRIPTION:
        note(f"cut the description to {MAX_DESCRIPTION} characters")
    kept: dict[str, str] = {}
    given = [(name, str(value)) for name, value in origin.items() if value]
    for name, value in given + sorted(tags.items()):
        plain = re.sub(r"[^A-Za-z0-9_./-]+", "_", _without_accents(name)).lstrip("_./-")[:63]
        line = "".join(c if c.isprintable() else " " for c in value or "")[:MAX_TAG_VALUE]
        if not plain or plain in kept or len(kept) == _MOST_TAGS:
            note(f"left out the tag {name!r}, for which there is no name or no room")
            continue
        if plain != name:
            note(f"the tag {name!r} is named {plain}")
        if line != (value or ""):
            note(f"made the tag {name!r} one line of up to {MAX_TAG_VALUE} characters")
        kept[plain] = line
    text = (description or "")[:MAX_DESCRIPTION].replace("\0", "\ufffd")
    return flatten({"description": text, "tags": kept})


def _without_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
