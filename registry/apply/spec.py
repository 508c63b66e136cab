"""Defines `batchline.yaml`, the spec of some models, and reads it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from batchline.core.config.options import Options, parse_options, to_data
from batchline.core.config.version_config import MAX_CONFIG_BYTES, read_yaml
from batchline.core.errors import BatchlineError, InvalidConfig
from batchline.core.metadata import plain_metadata
from batchline.core.names import check_name, check_other_name, parse_ref
from batchline.core.releases.requirements import RequirementTerms, parse_terms

SPEC_FORMAT = 1
SPEC_NAME = "batchline.yaml"

_LABEL = re.compile(r"(?!\d+\Z)\w[\w.-]{0,62}")

Text = Annotated[str, Meta(min_length=1)]
# A number with a point is refused, since 1.10 would become 1.1.
Tags = dict[str, str | int | bool]


class _Reading(Options, frozen=True):
    """The options that say how a table is read."""

    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None


class VersionSpec(_Reading, frozen=True, kw_only=True):
    """A version: where its files are, and how it is registered."""

    source: Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
    digest: str | None = None
    origin: str = ""
    trust_code: bool = False
    # The config itself, or the path of its file.
    config: dict[str, Any] | Text = {}
    example: Text | None = None
    keep_rows: bool = True
    sample: Text | None = None
    # The label of the version to call, in place of one that a pipeline's manifest names.
    steps: dict[str, str] = {}
    description: str | None = None
    tags: Tags = {}
    metrics: dict[str, int | float] = {}
    params: dict[str, Any] = {}


class DatasetSpec(_Reading, frozen=True, kw_only=True):
    """A labelled file that is kept with a model, with the options of `batchline dataset add`."""

    file: Text
    digest: str | None = None
    label: Text
    positive: str | int | None = None
    task: Literal["classification", "regression"] | None = None
    output: str | None = None
    classes: tuple[str | int, ...] | None = None
    columns: tuple[str, ...] | None = None
    parameters: dict[str, Any] | str | None = None
    input_format: str | None = None


class AliasSpec(Options, frozen=True):
    """An alias. What is None stays as the installation has it."""

    # A label in this spec, or a number in the installation.
    version: str | Annotated[int, Meta(ge=1, le=999_999_999)] | None = None
    protected: bool | None = None
    pins_steps: bool = False
    requirements: tuple[RequirementTerms, ...] = ()


class ModelSpec(Options, frozen=True):
    """A model. `read_spec` fills its last three fields with their specs."""

    description: str | None = None
    team: str | None = None
    shared_with: tuple[str, ...] = ()
    tags: Tags = {}
    other_names: tuple[str, ...] = ()
    # By label, which is a name for the version in this spec only.
    versions: dict[Any, Any] = {}
    aliases: dict[Any, Any] = {}
    datasets: dict[Any, Any] = {}


class _Document(Options, frozen=True):
    models: dict[Any, Any]
    format: int = SPEC_FORMAT


@dataclass(frozen=True)
class Spec:
    """The models of a file, and the folder from which its paths start."""

    models: dict[str, ModelSpec]
    folder: Path


def read_spec(path: Path) -> Spec:
    """Read and check a spec, or the one in a folder. It opens none of the files that it names."""
    path = path / SPEC_NAME if path.is_dir() else path
    data = read_file(path)
    if isinstance(data, dict) and data.get("format") not in (None, SPEC_FORMAT):
        raise InvalidConfig(f"this release reads format {SPEC_FORMAT}; upgrade it", "format")
    if not (isinstance(data, dict) and data.get("models")):
        raise InvalidConfig("expected the key `models`, with at least one model", str(path))
    # As in Compose, such keys are places for YAML's anchors.
    data = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    models = {}
    for name, model in parse_options(_filled(data), _Document).models.items():
        with at(f"models.{name}"):
            models[check_name(str(name), "model")] = _model(model)
    _check_steps(models)
    return Spec(models, path.parent.absolute())


def read_file(path: Path) -> Any:
    """Return what a file of YAML or JSON holds."""
    try:
        with path.open("rb") as file:
            return read_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
    except OSError as error:
        raise InvalidConfig(f"cannot be read: {error.strerror}", str(path)) from error


@contextmanager
def at(place: str) -> Iterator[None]:
    """Start the place of each error inside with `place`, such as `models.iris`."""
    try:
        yield
    except BatchlineError as error:
        is_key = re.fullmatch(r"[\w.\[\]@-]+", error.path or "")
        path = f"{place}{'.' if is_key else ': '}{error.path}" if error.path else place
        raise type(error)(error.message, path) from error


def _model(data: object) -> ModelSpec:
    model = parse_options(_filled(data), ModelSpec)
    versions, aliases, datasets = {}, {}, {}
    for label, version in model.versions.items():
        with at(f"versions.{label}"):
            if not (isinstance(label, str) and _LABEL.fullmatch(label)):
                raise InvalidConfig("expected a label such as v1; the installation gives numbers")
            versions[label] = _version(version)
    for name, alias in model.aliases.items():
        with at(f"aliases.{name}"):
            aliases[check_name(str(name), "alias")] = _alias(alias, versions)
    for name, dataset in model.datasets.items():
        with at(f"datasets.{name}"):
            datasets[check_name(str(name), "data set")] = parse_options(
                _filled(dataset), DatasetSpec
            )
    for name in model.other_names:
        check_other_name(name)
    texts = plain_metadata(model.description, _texts(model.tags))
    return replace(model, tags=texts["tags"], versions=versions, aliases=aliases, datasets=datasets)


def _version(data: object) -> VersionSpec:
    given = {"source": data} if isinstance(data, str) else _filled(data)
    version = parse_options(given, VersionSpec)
    if version.example and version.sample:
        raise InvalidConfig("give an example or a sample, not both")
    tags = _texts(version.tags)
    metadata = plain_metadata(version.description, tags, version.metrics, version.params)
    return replace(version, **metadata)


def _alias(data: object, versions: dict[str, VersionSpec]) -> AliasSpec:
    alias = parse_options(_filled(data if isinstance(data, dict) else {"version": data}), AliasSpec)
    if isinstance(alias.version, str) and alias.version not in versions:
        labels = ", ".join(versions) or "none"
        raise InvalidConfig(f"no version has the label {alias.version!r}; the labels are {labels}")
    if alias.pins_steps and not alias.protected:
        raise InvalidConfig("it needs `protected: true`", "pins_steps")
    for index, terms in enumerate(alias.requirements):
        with at(f"requirements[{index}]"):
            parse_terms(to_data(terms))
    return alias


def _check_steps(models: dict[str, ModelSpec]) -> None:
    for name, model in models.items():
        for label, version in model.versions.items():
            for ref, step_label in version.steps.items():
                with at(f"models.{name}.versions.{label}.steps.{ref}"):
                    step = parse_ref(ref).model
                    if step_label not in models.get(step, ModelSpec()).versions:
                        raise InvalidConfig(f"{step} has no version with the label {step_label!r}")


def _filled(data: object) -> object:
    """Return a mapping without the keys that are left empty."""
    if isinstance(data, dict):
        return {key: value for key, value in data.items() if value is not None}
    return {} if data is None else data


def _texts(tags: Tags) -> dict[str, str]:
    return {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in tags.items()}
