"""Prepares a spec's version: its files, their digest, its config and its training sample."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from batchline.client.example.files import READING_OPTIONS, sample_file
from batchline.client.interfaces import Data
from batchline.codecs.files.source_files import SourceLimits, gather, link, whole_digest
from batchline.core.config.runtime_kinds import choose_model
from batchline.core.config.version_config import parse_config
from batchline.core.errors import Forbidden, InvalidConfig
from batchline.core.names import Ref, parse_ref
from batchline.core.pipelines.manifest import MAX_MANIFEST_BYTES, read_manifest, with_refs
from batchline.core.samples.matching import for_config
from batchline.core.samples.sample import TrainingSample, parse_sample
from registry.apply.spec import VersionSpec, at, read_file
from registry.apply.yaml_writer import write_yaml
from registry.sources import Prepared, prepare
from registry.versions.checks import check_version


class WantedVersion:
    """A version that a spec asks for. Its temporary files last until `cleanup` closes."""

    def __init__(
        self, model: str, label: str, spec: VersionSpec, folder: Path, cleanup: ExitStack
    ) -> None:
        self.model, self.label, self.spec = model, label, spec
        self.place = f"models.{model}.versions.{label}"
        self._folder, self._cleanup = folder, cleanup
        # The installation's version, once one has been found or registered.
        self.found: Data | None = None
        with at(f"{self.place}.config"):
            own = spec.config
            self.config = parse_config(read_file(folder / own) if isinstance(own, str) else own)

    @property
    def address(self) -> str:
        """Return its source if that is an `hf:` name or a URL, and otherwise ""."""
        source = self.spec.source
        is_address = isinstance(source, str) and (source.startswith("hf:") or "://" in source)
        return str(source) if is_address else ""

    @property
    def paths(self) -> tuple[str, ...]:
        source = self.spec.source
        return (source,) if isinstance(source, str) else source

    @cached_property
    def prepared(self) -> Prepared:
        """Fetch or gather the files, and run the checks that need no worker."""
        source = self.address or [self._folder / path for path in self.paths]
        with at(self.place):
            prepared = self._cleanup.enter_context(
                prepare(source, self.config, allowed_urls=None, show_progress=True)
            )
            try:
                check_version(prepared.config, [*_files(prepared.folder)], self.spec.trust_code)
            except Forbidden:
                problem = "it runs code when it is loaded; if you trust it, add `trust_code: true`"
                raise Forbidden(problem) from None
        return prepared

    @cached_property
    def digest(self) -> str:
        """Return the digest of the source's files. Raise if the spec names another."""
        found = _digest(self.prepared.folder)
        if self.spec.digest not in (None, found):
            raise InvalidConfig(
                f"expected {self.spec.digest}, but the files of {', '.join(self.paths)} have "
                f"{found}; restore them or, if the change is meant, write that digest",
                f"{self.place}.digest",
            )
        return found

    @cached_property
    def sample(self) -> TrainingSample | None:
        spec = self.spec
        # A hub's model may be known without a download.
        config = self.config if self.address else self.prepared.config
        with at(self.place):
            if spec.sample:
                return parse_sample(read_file(self._folder / spec.sample))
            if spec.example is None:
                return None
            options = {name: getattr(spec, name) for name in READING_OPTIONS}
            sample = sample_file(self._folder / spec.example, "", spec.keep_rows, options)
            return for_config(sample, config)

    @cached_property
    def calls(self) -> dict[str, str]:
        """Return what each of a pipeline's steps calls, as its manifest names it."""
        calls = {}
        if not self.address.startswith("hf:") and self._manifest:
            with at(self.place):
                graph = read_manifest(self._manifest[1], self.model)[0]
            calls = {step.name: step.ref for step in graph.steps}
        if unknown := self.spec.steps.keys() - calls.values():
            raise InvalidConfig(f"no step calls {min(unknown)}", f"{self.place}.steps")
        return calls

    @property
    def refs(self) -> list[Ref]:
        return [*map(parse_ref, dict.fromkeys(self.calls.values()))]

    def files(self, numbers: Mapping[str, int]) -> tuple[Path, str]:
        """Return the folder to register, and its digest.

        `numbers` has the installation's number for each of the spec's `steps`. If one differs from
        the manifest's, the folder has a new manifest.
        """
        folder, digest = self.prepared.folder, self.digest
        refs = {ref: f"{parse_ref(ref).model}@{number}" for ref, number in numbers.items()}
        if not (self._manifest and any(old != new for old, new in refs.items())):
            return folder, digest
        name, text = self._manifest
        copy = link(_files(folder), Path(self._cleanup.enter_context(TemporaryDirectory())))
        (copy / name).unlink()
        (copy / name).write_bytes(write_yaml(with_refs(text, refs)))
        return copy, _digest(copy)

    @cached_property
    def _manifest(self) -> tuple[str, bytes] | None:
        """Return the name and the text of a pipeline's manifest."""
        files = _files(self.prepared.folder)
        runtime, name = choose_model(self.prepared.config, [*files])
        if runtime != "pipeline":
            return None
        with files[name].open("rb") as file:
            return name, file.read(MAX_MANIFEST_BYTES + 1)


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InvalidConfig(f"cannot be read: {error.strerror}", str(path)) from error


def _files(folder: Path) -> dict[str, Path]:
    return gather([folder], SourceLimits())


def _digest(folder: Path) -> str:
    return "sha256:" + whole_digest({name: sha256_of(f) for name, f in _files(folder).items()})
