"""Works out the plan that makes an installation match a spec. Planning changes nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from batchline.client.evaluations import EvaluationService
from batchline.client.interfaces import Registry
from batchline.core.errors import Forbidden, InvalidConfig
from batchline.core.names import LIVE
from registry.apply.alias_changes import AliasChanges
from registry.apply.changes import ApplyOptions, Change, Plan
from registry.apply.deletions import Pruner
from registry.apply.installed import InstalledModel
from registry.apply.matching import Matcher
from registry.apply.model_changes import dataset_changes, model_changes, team_changes
from registry.apply.spec import AliasSpec, Spec
from registry.apply.version_changes import VersionChanges
from registry.apply.wanted import WantedVersion


@contextmanager
def make_plan(
    registry: Registry, evaluations: EvaluationService, spec: Spec, options: ApplyOptions
) -> Iterator[Plan]:
    """Provide the plan, which can be carried out inside the `with` block.

    Every file has by then been read, and checked against its digest.
    """
    with ExitStack() as cleanup:
        yield _Planner(registry, evaluations, spec, options, cleanup).plan()


class _Planner:
    """Puts the changes in order: what a pipeline calls comes before it."""

    def __init__(
        self,
        registry: Registry,
        evaluations: EvaluationService,
        spec: Spec,
        options: ApplyOptions,
        cleanup: ExitStack,
    ) -> None:
        self._registry, self._evaluations = registry, evaluations
        self._spec, self._options = spec, options
        self._wanted = {
            (name, label): WantedVersion(name, label, version, spec.folder, cleanup)
            for name, model in spec.models.items()
            for label, version in model.versions.items()
        }
        self._installed = cache(partial(InstalledModel, registry, evaluations))
        self._matcher = Matcher(spec, self._wanted, self._installed)
        self._plan = Plan()
        self._begun: set[tuple[object, ...]] = set()

    def plan(self) -> Plan:
        self._matcher.match()
        for name in self._spec.models:
            self._once(self._model, name)
        Pruner(
            self._registry, self._spec, self._wanted, self._installed, self._options, self._plan
        ).plan()
        return self._plan

    def _once(self, step: Callable[..., None], *arguments: str) -> None:
        if (step, *arguments) not in self._begun:
            self._begun.add((step, *arguments))
            step(*arguments)

    def _model(self, name: str) -> None:
        model, installed = self._spec.models[name], self._installed(name)
        for label in model.versions:
            for ref in self._wanted[name, label].refs:
                if ref.model in self._spec.models:
                    self._once(self._model, ref.model)
        # A pipeline changes teams before its steps, which it could otherwise no longer call.
        self._plan.changes[:0] = team_changes(self._registry, model, installed, self._options.prune)
        self._add(model_changes(self._registry, model, installed, self._options.prune))
        self._add(dataset_changes(self._evaluations, model, installed, self._spec.folder))
        for alias in self._guarded(name):
            changes = self._alias_changes(name, alias)
            self._add(changes.guards())
            self._plan.notes += [
                f"the requirement of {name}@{alias}, {terms.in_words()}, is not in the file; "
                "--prune removes it"
                for terms in ([] if self._options.prune else changes.other_requirements())
            ]
        # The first ready version gets `live`, so that must be the one which the spec points it at.
        if LIVE not in installed.aliases and model.aliases.get(LIVE, AliasSpec()).version:
            self._once(self._alias, name, LIVE)
        elif model.versions and not installed.versions:
            self._plan.notes.append(f"the first ready version of {name} gets the alias {LIVE}")
        for label in model.versions:
            self._once(self._version, name, label)
        for alias in model.aliases:
            self._once(self._alias, name, alias)

    def _version(self, name: str, label: str) -> None:
        one = self._wanted[name, label]
        # Only a pipeline that calls its own model has steps that are not planned yet.
        for step in self._matcher.steps(one).values():
            self._once(self._version, step.model, step.label)
        for ref in one.refs:
            if ref.model == name and ref.target in self._spec.models[name].aliases:
                self._once(self._alias, name, str(ref.target))
        self._check_steps(one)
        installed = self._installed(name)
        changes = VersionChanges(self._registry, one, installed, self._matcher, self._options)
        self._add(changes.plan(), one)

    def _alias(self, name: str, alias: str) -> None:
        one = self._wanted.get((name, self._spec.models[name].aliases[alias].version))
        if one:
            self._once(self._version, name, one.label)
        changes = self._alias_changes(name, alias)
        self._add(changes.moves(one), one)
        self._plan.notes += [
            f"move {move['id']} of {name}@{alias}, to version {move['version']}, awaits approval "
            f"and is not in the file; to end it: batchline alias reject {name} {move['id']}"
            for move in changes.other_requests(one)
        ]

    def _check_steps(self, one: WantedVersion) -> None:
        """Refuse a new pipeline that calls what neither the spec nor the installation has."""
        for model, target in one.refs if one.found is None else ():
            ref, listed = f"{model}@{target}", self._spec.models.get(model)
            aliases = listed.aliases if listed else {}
            first_live = target == LIVE and listed and listed.versions
            if ref in one.spec.steps or first_live or aliases.get(target, AliasSpec()).version:
                continue
            if isinstance(target, int) and listed and listed.versions:
                note = f"{one.model} calls {ref}, by this installation's numbers; see `steps`"
                self._plan.notes.append(note)
            try:
                known = self._installed(model)
            except Forbidden:
                # Another team may have shared it, which only the registration can tell.
                continue
            if target not in {*known.aliases, *known.versions}:
                raise InvalidConfig(f"it calls {ref}, which does not exist", one.place)

    def _guarded(self, name: str) -> list[str]:
        """List the model's aliases in the spec, and any others that have requirements."""
        required = (row["alias"] for row in self._installed(name).requirements)
        return list(dict.fromkeys([*self._spec.models[name].aliases, *required]))

    def _alias_changes(self, name: str, alias: str) -> AliasChanges:
        model, installed = self._spec.models[name], self._installed(name)
        return AliasChanges(self._registry, model, installed, alias, self._options)

    def _add(self, changes: Iterable[Change], one: WantedVersion | None = None) -> None:
        for change in changes:
            change.needs = [f"{model}@{target}" for model, target in one.refs] if one else ()
            self._plan.changes.append(change)
