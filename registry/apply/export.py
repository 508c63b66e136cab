"""Writes an installation's models to a folder, as a spec with the versions' files."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from batchline.client.downloading import download
from batchline.client.evaluations import EvaluationService
from batchline.client.interfaces import Data, Registry
from batchline.codecs.files.source_files import SourceLimits, gather
from batchline.core.config.inferred import config_of, settings_of
from batchline.core.config.options import to_data
from batchline.core.config.requirements import without_credentials
from batchline.core.config.runtime_kinds import choose_model
from batchline.core.config.version_config import Batching, parse_config
from batchline.core.errors import BatchlineError, Conflict, Forbidden, NotFound
from batchline.core.names import NAME_PATTERN, Ref, check_name, parse_ref
from batchline.core.pipelines.manifest import read_manifest
from registry.apply.alias_changes import terms_of
from registry.apply.installed import InstalledModel
from registry.apply.spec import SPEC_FORMAT, SPEC_NAME
from registry.apply.yaml_writer import write_yaml

# A config that takes more bytes as JSON gets a file of its own.
_MAX_INLINE = 4000
# Otherwise git may change the files' line ends, and with them their digests.
_GITATTRIBUTES = b"* -text\n"


@dataclass
class Exporter:
    """Writes one export. `note` is told of each thing that it adds or leaves out."""

    registry: Registry
    evaluations: EvaluationService
    note: Callable[[str], object]
    all_versions: bool = False
    with_samples: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._models: dict[str, Data] = {}
        self._installed: dict[str, InstalledModel] = {}
        # What is to be written, by its path in the folder.
        self._files: dict[str, bytes] = {}
        self._versions: dict[str, Data] = {}
        # For each pipeline, the version that its copy will call at each step's path.
        self._calls: dict[str, dict[str, str]] = {}

    def export(self, names: Sequence[str], folder: Path, progress: Callable[[int], object]) -> Path:
        """Export each NAME, NAME@ALIAS or NAME@N, or else all models. Return the spec's path."""
        for name in names or [model["name"] for model in self.registry.models()]:
            if "@" in name:
                self._add(parse_ref(name))
            else:
                self._add_whole(self._model(name))
        if not self._models:
            raise NotFound("there is no model to export")
        models = {name: _filled(model) for name, model in sorted(self._models.items())}
        self._files[SPEC_NAME] = write_yaml({"format": SPEC_FORMAT, "models": models})
        try:
            self._write(folder, progress)
        except OSError as error:
            place = str(error.filename or folder)
            raise BatchlineError(f"cannot be written: {error.strerror}", place) from error
        return folder / SPEC_NAME

    def _write(self, folder: Path, progress: Callable[[int], object]) -> None:
        """Write the spec last, so that it never names a file that has not arrived."""
        for name, content in self._files.items():
            if (
                not self.overwrite
                and (path := folder / name).exists()
                and path.read_bytes() != content
            ):
                raise Conflict(
                    "exists, and differs; choose another folder, or --overwrite", str(path)
                )
        for name, version in self._versions.items():
            ref = f"{version['model']}@{version['version']}"
            download(self.registry, ref, folder / name, overwrite=self.overwrite, progress=progress)
            own = {file["path"] for file in version["artifact"]["files"]}
            if strays := gather([folder / name], SourceLimits()).keys() - own:
                raise Conflict(f"is no file of {ref}; remove it", str(folder / name / min(strays)))
            if not (attributes := (folder / name).with_name(".gitattributes")).exists():
                attributes.write_bytes(_GITATTRIBUTES)
        for model in self._models.values():
            for dataset in model["datasets"].values():
                (folder / dataset["file"]).parent.mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def _model(self, name: str) -> InstalledModel:
        if name not in self._installed:
            data = self.registry.model(name)
            self._installed[name] = InstalledModel(self.registry, self.evaluations, name)
            own = ("description", "team", "shared_with", "tags", "other_names")
            parts: Data = {"versions": {}, "aliases": {}, "datasets": {}}
            self._models[name] = {key: data[key] for key in own} | parts
        return self._installed[name]

    def _add_whole(self, model: InstalledModel) -> None:
        for number, version in reversed(model.versions.items()):
            if version["aliases"] or (self.all_versions and version["status"] == "ready"):
                self._version(model, number)
        if model.versions and not (model.aliases or self.all_versions):
            self.note(f"{model.name} has no alias, so it has no version without --all-versions")
        for alias in sorted({*model.aliases, *(row["alias"] for row in model.requirements)}):
            self._alias(model, alias)

    def _add(self, ref: Ref) -> None:
        model = self._model(ref.model)
        if isinstance(ref.target, int):
            self._version(model, ref.target)
        elif ref.target in model.aliases:
            self._alias(model, ref.target)
        else:
            raise NotFound(f"{ref.model} has no alias {ref.target!r}")

    def _alias(self, model: InstalledModel, name: str) -> None:
        now = model.aliases.get(name, {})
        rows = [row for row in model.requirements if row["alias"] == name]
        # Without `protected: false`, a copy never asks to lift the other installation's protection.
        alias = _filled(
            {
                "version": now and self._version(model, now["version"]),
                "protected": now.get("protected"),
                "pins_steps": now.get("pins_steps"),
                "requirements": [to_data(terms_of(row)) for row in rows],
            }
        )
        self._models[model.name]["aliases"][name] = (
            alias if [*alias] != ["version"] else alias["version"]
        )
        for row in rows:
            self._dataset(model, model.datasets[row["dataset"]])

    def _dataset(self, model: InstalledModel, dataset: Data) -> None:
        name, written = dataset["name"], self._models[model.name]["datasets"]
        if name not in written:
            suffix = "".join(PurePosixPath(dataset["file"]).suffixes)
            file = f"{model.name}/datasets/{check_name(name, 'data set')}{suffix}"
            written[name] = {"file": file, "digest": f"sha256:{dataset['digest']}"}
            written[name] |= dataset["options"]
            self.note(
                f"{model.name} requires the data set {name}, whose rows cannot be downloaded. For "
                f"an installation that lacks it, copy {dataset['file']} to {file}"
            )

    def _version(self, model: InstalledModel, number: int) -> str:
        """Add a version, with all that it calls if it is a pipeline. Return its label."""
        label, written = f"v{number}", self._models[model.name]["versions"]
        if label in written:
            return label
        version, ref = model.version(number), f"{model.name}@{number}"
        if version["status"] != "ready":
            raise Conflict(f"{ref} is {version['status']}; only a ready version can be exported")
        path = f"{model.name}/{label}-{version['digest'].removeprefix('sha256:')[:8]}"
        # Its parts come from a server.
        if not re.fullmatch(rf"{NAME_PATTERN}/v\d+-[0-9a-f]{{8}}", path):
            raise BatchlineError(f"the installation's reply gives the folder {path[:200]!r}", ref)
        self._versions[path] = version
        source = without_credentials(version["artifact"]["source"])
        exported = f"an export of {ref}: {source}" if source else f"an export of {ref}"
        entry = written[label] = {
            "source": path,
            "digest": version["digest"],
            "origin": source if source.startswith("hf:") else exported,
        }
        config = self._config(version, ref)
        if len(text := msgspec.json.encode(config)) > _MAX_INLINE:
            self._files[file := f"{path}.config.json"] = msgspec.json.format(text) + b"\n"
        # An evaluation's metrics are about this installation's data sets.
        prefixes = tuple(f"{each['prefix']}/" for each in version["evaluations"])
        metrics = version["metrics"].items()
        entry |= _filled(
            {
                "trust_code": version["trusted"],
                "description": version["description"],
                "tags": version["tags"],
                "metrics": {name: v for name, v in metrics if not name.startswith(prefixes)},
                "params": version["params"],
                "sample": version["sample"] and self._sample(model, number, path),
                "steps": config["runtime"] == "pipeline" and self._steps(version, ref),
                "config": file if len(text) > _MAX_INLINE else config,
            }
        )
        return label

    def _config(self, version: Data, ref: str) -> Data:
        """Return the whole config, so that the copy is served alike without its example."""
        usual, own = Batching().whole(), version["config"]
        batching = {name: value for name, value in own["batching"].items() if value != usual[name]}
        settings = settings_of(parse_config(own | {"batching": batching}))
        given = version["given"]["settings"]
        settings |= {name: value for name, value in given.items() if name not in settings}
        listed = settings.get("environment.requirements") or []
        if (hidden := [*map(without_credentials, listed)]) != listed:
            settings["environment.requirements"] = hidden
            self.note(f"the credentials in the requirements of {ref} are written as ****")
        return dict(to_data(config_of(settings)))

    def _sample(self, model: InstalledModel, number: int, path: str) -> str | None:
        if not self.with_samples:
            self.note(
                f"the training sample of {model.name}@{number} is left out, since it may be "
                "private. To give the copy its rows and its reference for drift, add --with-samples"
            )
            return None
        self._files[file := f"{path}.sample.json"] = msgspec.json.encode(model.sample(number))
        return file

    def _steps(self, version: Data, ref: str) -> dict[str, str]:
        """Add what a pipeline calls. Return the labels of the steps that follow no alias."""
        name, pins = version["model"], version["pins"]
        paths = [file["path"] for file in version["artifact"]["files"]]
        file = choose_model(parse_config(version["config"]), paths)[1]
        manifest = b"".join(self.registry.read_file(name, version["version"], file))
        labels: dict[str, str] = {}
        calls = self._calls[ref] = {}
        for step in read_manifest(manifest, name)[0].steps:
            named, pin = parse_ref(step.ref), pins.get(step.name)
            try:
                aliases = self._model(named.model).data["aliases"]
            except Forbidden as error:
                # In another installation, the same number would be some other version.
                if isinstance(named.target, int):
                    raise Forbidden(f"{ref} calls {step.ref}: {error}") from error
                self.note(f"{ref} calls {step.ref}, which is left out: {error}")
                continue
            current = f"{named.model}@{aliases.get(named.target, named.target)}"
            called = calls[step.name] = pin or current
            target = named if called == current else parse_ref(called)
            self._add(target)
            if isinstance(target.target, int):
                labels[step.ref] = f"v{target.target}"
            calls |= {f"{step.name}/{path}": to for path, to in self._calls.get(called, {}).items()}
        if path := next((path for path in calls if pins.get(path, calls[path]) != calls[path]), ""):
            raise Conflict(
                f"{ref} is pinned to {pins[path]} at {path}, where its inner pipeline now calls "
                f"{calls[path]}. A copy would answer differently, so register {name} again"
            )
        return labels


def _filled(data: Data) -> Data:
    return {key: value for key, value in data.items() if value}
