"""Plans the registration of a spec's version, or the edits of the one that stands for it."""

import hashlib
import time
from collections.abc import Iterator

import msgspec
from tqdm import tqdm

from batchline.client.interfaces import Data, Registry
from batchline.client.registering import PendingVersionPoller
from batchline.core.config.environment import EnvironmentConfig
from batchline.core.config.inferred import inferred_settings
from batchline.core.errors import Forbidden, InvalidConfig
from batchline.core.metadata import Registration
from registry.apply.changes import ApplyOptions, Change
from registry.apply.installed import InstalledModel
from registry.apply.matching import Matcher, metadata_changes
from registry.apply.model_changes import in_words
from registry.apply.wanted import WantedVersion


class VersionChanges:
    """Plans the changes that give the installation one wanted version."""

    def __init__(
        self,
        registry: Registry,
        one: WantedVersion,
        installed: InstalledModel,
        matcher: Matcher,
        options: ApplyOptions,
    ) -> None:
        self._registry, self._one, self._installed = registry, one, installed
        self._matcher, self._options = matcher, options

    def plan(self) -> Iterator[Change]:
        one = self._one
        if one.found is None:
            yield self._registration()
            return
        number = one.found["version"]
        subject = f"{one.model}@{number}"
        if one.found["status"] == "pending":
            summary = f"wait until {one.label} is ready"
            yield Change("wait", subject, summary, lambda: self._wait(number))
        settings, metadata = self._matcher.edits[one], metadata_changes(one.spec, one.found)
        if settings or metadata:
            edit: Data = {"config": _as_config(settings), "new_version": False, "trust_code": False}
            yield Change(
                "change",
                subject,
                f"edit {one.label} in place",
                lambda: self._registry.edit_version(one.model, number, **edit, **metadata),
                in_words(settings, "config.") + in_words(metadata),
            )

    def _registration(self) -> Change:
        one = self._one
        if one.spec.trust_code and not self._options.trust_code:
            problem = "it runs code when it is loaded; if you trust it, apply with --trust-code"
            raise Forbidden(problem, one.place)
        environment = one.config.environment or EnvironmentConfig()
        for index, requirement in enumerate(environment.requirements or ()):
            if "****" in requirement:
                raise InvalidConfig(
                    "the export left its credentials out; write them in place of ****",
                    f"{one.place}.config.environment.requirements[{index}]",
                )
        details = [one.digest]
        if one.spec.trust_code:
            details.append("Its code is trusted.")
        if one.sample:
            details.append(f"It keeps {len(one.sample.rows)} training rows.")
        for ref, step in self._matcher.steps(one).items():
            here = f"version {step.found['version']}" if step.found else f"the new {step.label}"
            details.append(f"Where its manifest names {ref}, it calls {here}.")
        source = one.prepared.label if one.address else ", ".join(one.paths)
        summary = f"register {one.label} from {source}"
        return Change("add", one.model, summary, self._register, details)

    def _register(self) -> str:
        one, spec, prepared = self._one, self._one.spec, self._one.prepared
        folder, digest = one.files(self._matcher.step_numbers(one))
        # Runs that race get one version, and one that failed is tried again under its number. A
        # version with these files that the plan has passed over is never returned.
        passed = [n for n, row in self._installed.versions.items() if row["digest"] == digest]
        sample = one.sample and one.sample.digest
        key = msgspec.json.encode(
            [one.label, digest, prepared.config, spec.trust_code, sample, passed]
        )
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        with tqdm(
            desc="storing", total=size, unit="B", unit_scale=True, delay=1, mininterval=1
        ) as bar:
            one.found = self._registry.add_version(
                one.model,
                folder,
                prepared.config,
                origin=spec.origin or prepared.label,
                trust_code=spec.trust_code,
                progress=bar.update,
                registration=Registration(
                    description=spec.description,
                    tags={name: str(value) for name, value in spec.tags.items()},
                    metrics=dict(spec.metrics),
                    params=spec.params,
                    idempotency_key=f"apply:{hashlib.sha256(key).hexdigest()}",
                    digest=digest,
                    sample=one.sample,
                    inferred=inferred_settings(one.config, prepared.config),
                ),
            )
        return self._wait(one.found["version"])

    def _wait(self, number: int) -> str:
        name, options = self._one.model, self._options
        poller = PendingVersionPoller(self._registry, name, number, options.timeout, options.report)
        while pause := poller.poll():
            time.sleep(pause)
        for note in poller.version["notes"]:
            options.report(f"note: {name}@{number}: {note}")
        if cause := poller.version["runs_alone"]:
            options.report(f"note: {name}@{number} runs one item at a time: {cause}")
        return f"it is {name}@{number}"


def _as_config(settings: Data) -> Data:
    """Return settings as the keys of a config that `edit_version` takes."""
    config: Data = {}
    for setting, value in settings.items():
        key, dot, name = setting.partition(".")
        config[key] = config.get(key, {}) | {name: value} if dot else value
    return config
