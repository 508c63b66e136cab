"""Plans what the `--prune` flags delete. What the installation would refuse to delete stays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial

from batchline.client.interfaces import Registry
from batchline.core.errors import InvalidConfig, NotFound
from batchline.core.names import LIVE, Ref, parse_ref
from registry.apply.changes import ApplyOptions, Change, Plan
from registry.apply.installed import InstalledModel
from registry.apply.spec import Spec
from registry.apply.wanted import WantedVersion

# What keeps a thing from being deleted, as its subject and in words. The subject "" never goes.
Holders = Iterable[tuple[str, str]]


class Pruner:
    """Adds the deletions to a plan that has its other changes, and a note on each that stays."""

    def __init__(
        self,
        registry: Registry,
        spec: Spec,
        wanted: Mapping[tuple[str, str], WantedVersion],
        installed: Callable[[str], InstalledModel],
        options: ApplyOptions,
        plan: Plan,
    ) -> None:
        self._registry, self._spec, self._wanted = registry, spec, wanted
        self._installed, self._options, self._plan = installed, options, plan
        self._lineage = cache(registry.lineage)
        self._moving = {change.subject for change in plan.changes if change.moves}
        self._going: dict[str, Change] = {}
        self._holders: dict[str, list[tuple[str, str]]] = {}

    def plan(self) -> None:
        for name in self._spec.models:
            self._aliases(name)
            if self._options.prune_versions:
                self._versions(name)
        if self._options.prune_models:
            self._models()
        # A pipeline that stays keeps its steps, and an alias its version.
        while held := dict(self._held()):
            for subject, holder in held.items():
                del self._going[subject]
                self._plan.notes.append(f"{subject} is not in the file, but stays for {holder}")
        self._plan.deletions += self._going.values()

    def _held(self) -> Iterator[tuple[str, str]]:
        for subject in self._going:
            for holder, words in self._holders[subject]:
                if self._going.keys().isdisjoint((holder, holder.partition("@")[0])):
                    yield subject, words

    def _aliases(self, name: str) -> None:
        for alias, now in self._installed(name).aliases.items():
            # Callers who name no alias get `live`, and a new model has it without being asked.
            if alias in (*self._spec.models[name].aliases, LIVE):
                continue
            subject = f"{name}@{alias}"
            if not self._options.prune:
                note = f"the alias {subject} is not in the file; --prune removes it"
                self._plan.notes.append(note)
                continue
            remove = partial(self._registry.remove_alias, name, alias, self._options.reason)
            effects = self._registry.consequences(name, alias, "remove")
            holders = [*self._pipelines(name, [now["version"]], alias)]
            holders += [("", "its protection")] * now["protected"]
            self._add(Change("remove", subject, "remove the alias", remove, effects), holders)

    def _versions(self, name: str) -> None:
        listed = {alias.version for alias in self._spec.models[name].aliases.values()}
        listed |= self._found(name)
        trials = [*self._trials(name)]
        for number, version in self._installed(name).versions.items():
            aliases = {f"{name}@{alias}" for alias in version["aliases"]} - self._moving
            if number in listed or not aliases <= self._going.keys():
                continue
            holders = [(alias, f"the alias {alias}") for alias in sorted(aliases)]
            holders += [(alias, words) for tried, alias, words in trials if tried == number]
            holders += self._pipelines(name, [number], number)
            delete = partial(self._delete_version, name, number)
            self._add(Change("remove", f"{name}@{number}", "delete the version", delete), holders)

    def _models(self) -> None:
        teams = self._teams()
        for model in self._registry.models():
            if (name := model["name"]) in self._spec.models or (model["team"] or "") not in teams:
                continue
            installed = self._installed(name)
            protected = (alias for alias, now in installed.aliases.items() if now["protected"])
            holders = [("", f"its protected alias {alias}") for alias in protected]
            holders += self._pipelines(name, installed.versions, None)
            summary = "delete the model, with its versions and their files"
            delete = partial(self._registry.delete_model, name)
            self._add(Change("remove", name, summary, delete), holders)

    def _teams(self) -> set[str]:
        """Return the teams of the spec's models, with "" for none.

        A team's key also reaches the models that have no team, which are not its to prune.
        """
        teams = set()
        for name, model in self._spec.models.items():
            if model.team is not None:
                teams.add(model.team)
            elif now := self._installed(name).data:
                teams.add(now["team"] or "")
        if not teams and self._registry.teams():
            problem = '--prune-models cannot tell whose models to delete; give a team, or ""'
            raise InvalidConfig(problem, f"models.{next(iter(self._spec.models))}.team")
        return teams or {""}

    def _trials(self, name: str) -> Iterator[tuple[int, str, str]]:
        """Yield each version that is tried or proposed on an alias. A move ends all of those."""
        installed = self._installed(name)
        for alias in installed.aliases:
            if (subject := f"{name}@{alias}") in self._moving:
                continue
            for move in installed.requests(alias, "move"):
                yield move["version"], subject, f"move {move['id']}, which awaits approval"
            for kind in ("canary", "shadow"):
                with suppress(NotFound):
                    number = self._registry.challenger(name, alias, kind)["version"]
                    yield number, subject, f"the {kind} of {subject}"

    def _pipelines(self, name: str, numbers: Iterable[int], target: str | int | None) -> Holders:
        """Yield the pipelines that call an alias or a number, or with None any, of a model."""

        def called(refs: Iterable[str]) -> bool:
            steps: Iterable[Ref] = map(parse_ref, refs)
            return any(step.model == name and target in (None, step.target) for step in steps)

        for one in self._wanted.values():
            if one.found is None and called({*one.calls.values()} - one.spec.steps.keys()):
                yield "", f"the pipeline {one.model}"
        for number in numbers:
            for user in self._lineage(name, number)["used_by"]:
                model, _, version = user.partition("@")
                if called(self._lineage(model, int(version))["steps"]):
                    yield user, f"the pipeline {user}"

    def _found(self, name: str) -> set[int]:
        found = (self._wanted[name, label].found for label in self._spec.models[name].versions)
        return {version["version"] for version in found if version}

    def _delete_version(self, name: str, number: int) -> None:
        # A version that had failed may since have been tried again, under its number.
        if number not in self._found(name):
            self._registry.delete_version(name, number)

    def _add(self, change: Change, holders: Holders) -> None:
        self._going[change.subject], self._holders[change.subject] = change, [*holders]
