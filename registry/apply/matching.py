"""Finds the installation's version for each of a spec's, by its files and config.

Numbers play no part, since two installations number the same version differently.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchline.client.interfaces import Data
from batchline.core.config.inferred import settings_of
from batchline.core.config.requirements import without_credentials
from batchline.core.config.version_config import EDITABLE, VersionConfig, parse_config
from batchline.core.errors import InvalidConfig
from batchline.core.names import parse_ref
from batchline.core.samples.sample import parse_sample
from registry.apply.installed import InstalledModel
from registry.apply.spec import AliasSpec, ModelSpec, Spec, VersionSpec
from registry.apply.wanted import WantedVersion

# A wanted version, a version that may stand for it, and the settings to change in that.
Pair = tuple[WantedVersion, Data, Data]
# Left out, these are chosen by the inspection. An edit could only reset them to their defaults.
_INSPECTED = ("batching.max_items", "batching.max_queued_items", "batching.timeout_ms", "examples")


class Matcher:
    """Sets `found` on each wanted version that the installation has. No two get the same one."""

    def __init__(
        self,
        spec: Spec,
        wanted: Mapping[tuple[str, str], WantedVersion],
        installed: Callable[[str], InstalledModel],
    ) -> None:
        self._spec, self._wanted, self._installed = spec, wanted, installed
        # The settings to change in place, for each version that was found.
        self.edits: dict[WantedVersion, dict[str, Any]] = {}

    def match(self) -> None:
        """Match them all. A pipeline comes after its steps, whose numbers it may hold."""
        left = list(self._wanted.values())
        taken: set[tuple[str, int]] = set()
        while left:
            due = [one for one in left if set(self._called(one).values()).isdisjoint(left)]
            if not due:
                raise InvalidConfig("its steps lead back to it", left[0].place)
            left = [one for one in left if one not in due]
            pairs = [(one, *candidate) for one in due for candidate in self._candidates(one)]
            for one, version, edits in self._best_first(pairs):
                if one.found is None and (key := (one.model, version["version"])) not in taken:
                    one.found, self.edits[one] = version, edits
                    taken.add(key)

    def steps(self, one: WantedVersion) -> dict[str, WantedVersion]:
        steps = one.spec.steps.items()
        return {ref: self._wanted[parse_ref(ref).model, label] for ref, label in steps}

    def step_numbers(self, one: WantedVersion) -> dict[str, int]:
        """Return the installation's numbers for those of a pipeline's `steps` that it has."""
        return {ref: step.found["version"] for ref, step in self.steps(one).items() if step.found}

    def _candidates(self, one: WantedVersion) -> list[tuple[Data, dict[str, Any]]]:
        installed, numbers = self._installed(one.model), self.step_numbers(one)
        if len(numbers) < len(one.spec.steps):
            return []
        if one.address and one.spec.digest:
            # With its commit and its digest, a hub's model is known without a download.
            known = installed.with_digest(one.spec.digest)
            known = [version for version in known if version["artifact"]["source"] == one.address]
            if found := [*self._fitting(one, one.config, known)]:
                return found
        digest, pins = one.files(numbers)[1], self._pins(one)
        versions = installed.with_digest(digest)
        if digest != one.digest:
            # Pins may do what the new manifest would.
            versions += [each for each in installed.with_digest(one.digest) if each["pins"]]
        # One that is pinned to other steps does not follow the spec's.
        versions = [v for v in versions if not v["pins"] or pins.items() <= v["pins"].items()]
        return [*self._fitting(one, one.prepared.config, versions)]

    def _called(self, one: WantedVersion) -> dict[str, WantedVersion | int]:
        """Return the version that each of a pipeline's steps is to call, where the spec says."""
        called: dict[str, WantedVersion | int] = {}
        for step, ref in one.calls.items():
            model, target = parse_ref(ref)
            alias = self._spec.models.get(model, ModelSpec()).aliases.get(target, AliasSpec())
            if version := one.spec.steps.get(ref, alias.version):
                called[step] = self._wanted[model, version] if isinstance(version, str) else version
        return called

    def _pins(self, one: WantedVersion, prefix: str = "") -> dict[str, str | None]:
        """Return the pins that agree with the spec. None is a version that is yet to be made."""
        pins: dict[str, str | None] = {}
        for step, version in self._called(one).items():
            path, model = prefix + step, parse_ref(one.calls[step]).model
            if isinstance(version, int):
                pins[path] = f"{model}@{version}"
            else:
                pins[path] = f"{model}@{version.found['version']}" if version.found else None
                pins |= self._pins(version, f"{path}/")
        return pins

    def _fitting(
        self, one: WantedVersion, config: VersionConfig, versions: list[Data]
    ) -> Iterator[tuple[Data, dict[str, Any]]]:
        """Yield the versions that are `one`, or that an edit in place would make so."""
        for version in versions:
            edits = setting_changes(config, version)
            in_place = all(
                setting.partition(".")[0] in EDITABLE
                and not (value is None and setting in _INSPECTED)
                for setting, value in edits.items()
            )
            # An edit must not reach the callers of an alias that the spec does not point here.
            harmless = not edits or set(version["aliases"]) <= self._aliases(one)
            alike = version["trusted"] == one.spec.trust_code and self._has_sample(one, version)
            if in_place and harmless and alike:
                yield version, edits

    def _has_sample(self, one: WantedVersion, version: Data) -> bool:
        if one.sample is None or one.sample.digest == version["given"]["sample"]:
            return True
        stored = version["sample"] and self._installed(one.model).sample(version["version"])
        return bool(stored) and parse_sample(stored).digest == one.sample.digest

    def _aliases(self, one: WantedVersion) -> set[str]:
        aliases = self._spec.models[one.model].aliases
        return {name for name, alias in aliases.items() if alias.version == one.label}

    def _best_first(self, pairs: list[Pair]) -> list[Pair]:
        """Sort pairs by what would have to change, and then put the newest version first.

        A label that has no other choice as good goes before one that has, which could otherwise
        take its version.
        """
        ranked = [(self._distance(*pair), pair) for pair in pairs]
        choices = Counter((distance, pair[0]) for distance, pair in ranked)
        ranked.sort(key=lambda r: (r[0], choices[r[0], r[1][0]], -r[1][1]["version"]))
        return [pair for _, pair in ranked]

    def _distance(self, one: WantedVersion, version: Data, edits: Data) -> tuple[int, ...]:
        moves = self._aliases(one) - set(version["aliases"])
        return len(edits), len(metadata_changes(one.spec, version)), len(moves)


def setting_changes(config: VersionConfig, version: Data) -> dict[str, Any]:
    """Return the settings in which a version differs from `config`. None resets one.

    A setting agrees if the version was given it, or has it now. What the inspection filled in is
    no difference.
    """
    wanted, given = settings_of(config), version["given"]["settings"]
    now = parse_config(version["config"])
    default = parse_config({"batching": VersionConfig().batching.whole()})
    changed = {
        setting: value
        for setting, value in wanted.items()
        if value != given.get(setting) and _value(config, setting) != _value(now, setting)
    }
    # An export leaves the credentials out.
    listed = _value(now, "environment.requirements") or ()
    if changed.get("environment.requirements") == [*map(without_credentials, listed)]:
        del changed["environment.requirements"]
    dropped = (name for name in given if _value(now, name) != _value(default, name))
    return changed | {setting: None for setting in dropped if setting not in wanted}


def metadata_changes(spec: VersionSpec, version: Data) -> Data:
    """Return the description, tags, metrics and params that a version lacks."""
    changes: Data = {}
    if spec.description not in (None, version["description"]):
        changes["description"] = spec.description
    for kind in ("tags", "metrics", "params"):
        wanted = getattr(spec, kind).items()
        if lacking := {name: v for name, v in wanted if (name, v) not in version[kind].items()}:
            changes[kind] = lacking
    return changes


def _value(config: VersionConfig, setting: str) -> Any:
    key, _, name = setting.partition(".")
    part = getattr(config, key)
    if not name:
        return part
    return part.get(name) if isinstance(part, dict) else getattr(part, name, None)
