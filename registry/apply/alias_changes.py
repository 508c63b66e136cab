"""Plans the changes of one alias: its requirements, its protection and its version."""

from collections.abc import Callable, Iterator
from functools import partial

from batchline.client.interfaces import Data, Registry
from batchline.client.registering import point_alias
from batchline.core.config.options import to_data
from batchline.core.errors import InvalidConfig
from batchline.core.names import LIVE
from batchline.core.releases.requirements import RequirementTerms, parse_terms
from registry.apply.changes import Action, ApplyOptions, Change
from registry.apply.installed import InstalledModel
from registry.apply.spec import AliasSpec, ModelSpec
from registry.apply.wanted import WantedVersion


class AliasChanges:
    """Plans the changes of an alias. The guards that a spec adds hold for its own move."""

    def __init__(
        self,
        registry: Registry,
        model: ModelSpec,
        installed: InstalledModel,
        alias: str,
        options: ApplyOptions,
    ) -> None:
        self._registry, self._model, self._installed = registry, model, installed
        self._name, self._alias, self._options = installed.name, alias, options
        self._spec: AliasSpec = model.aliases.get(alias, AliasSpec())
        self._now = installed.aliases.get(alias, {})
        self._subject = f"{installed.name}@{alias}"
        self._place = f"models.{installed.name}.aliases.{alias}"
        rows = [row for row in installed.requirements if row["alias"] == alias]
        self._required = {terms_of(row): row["id"] for row in rows}

    def guards(self) -> Iterator[Change]:
        """Plan what comes before any version is registered, which may itself move `live`."""
        for terms in dict.fromkeys(self._spec.requirements):
            if terms not in self._required:
                yield self._require(terms)
        for terms in self.other_requirements() if self._options.prune else ():
            number = self._required[terms]
            asked = self._installed.requests(self._alias, "unrequire")
            yield self._ask(
                "remove",
                f"stop requiring {terms.in_words()}",
                [move for move in asked if move["details"]["id"] == number],
                partial(
                    self._registry.remove_requirement, self._name, number, self._options.reason
                ),
            )
        if self._now:
            yield from self._protection()

    def other_requirements(self) -> list[RequirementTerms]:
        """List the requirements that the alias has, and that the spec does not list."""
        return [terms for terms in self._required if terms not in self._spec.requirements]

    def other_requests(self, one: WantedVersion | None) -> list[Data]:
        """List the moves that await approval, and that would take the alias from its spec."""
        number = self._number(one)
        asked = self._installed.requests(self._alias, "move") if number else []
        return [move for move in asked if move["version"] != number]

    def moves(self, one: WantedVersion | None) -> Iterator[Change]:
        """Plan the rest. `one` is the alias's version, if the spec names that by a label."""
        number = self._number(one)
        if isinstance(number, int) and not self._installed.versions.get(number, {}).get("digest"):
            raise InvalidConfig(f"{self._name} has no version {number}, or it failed", self._place)
        if number is None and self._spec.protected and not self._now:
            raise InvalidConfig("it does not exist yet, so it needs a `version`", self._place)
        if number not in (None, self._now.get("version")):
            yield self._move(one, number if isinstance(number, int) else None)
        if not self._now:
            yield from self._protection()
        elif self._now["protected"] and self._spec.protected is False:
            asked = self._installed.requests(self._alias, "unprotect")
            yield self._ask("change", "lift its protection", asked, self._call("unprotect"))

    def _number(self, one: WantedVersion | None) -> int | str | None:
        """Return the number of the alias's version, or its label until it has a number."""
        return int(one.found["version"]) if one and one.found else self._spec.version

    def _require(self, terms: RequirementTerms) -> Change:
        if terms.dataset not in {*self._model.datasets, *self._installed.datasets}:
            problem = f"{self._name} has no data set {terms.dataset!r}; add it under `datasets`"
            raise InvalidConfig(problem, f"{self._place}.requirements")
        add, reason = self._registry.add_requirement, self._options.reason
        run = partial(add, self._name, self._alias, reason=reason, **to_data(terms))
        return Change("add", self._subject, f"require {terms.in_words()}", run)

    def _protection(self) -> Iterator[Change]:
        if self._spec.protected and not self._now.get("protected"):
            details = ["From then on, a second person must approve each move."]
            yield Change("change", self._subject, "protect it", self._call("protect"), details)
        if self._spec.pins_steps and not self._now.get("pins_steps"):
            yield Change("change", self._subject, "pin its steps", self._call("pin_steps"))

    def _move(self, one: WantedVersion | None, number: int | None) -> Change:
        before = self._now.get("version", 0)
        target = f"version {number}"
        if one:
            target = f"{one.label} ({target})" if number else one.label
        summary = (
            f"move it from version {before} to {target}" if before else f"point it at {target}"
        )

        def run() -> Data | None:
            to = self._number(one)
            assert isinstance(to, int)
            # A model's first ready version gets `live` by itself.
            if self._alias == LIVE and self._registry.model(self._name)["aliases"].get(LIVE) == to:
                return None
            return point_alias(
                self._registry,
                self._name,
                self._alias,
                to,
                allow_breaking=self._options.allow_breaking,
                expected_version=before,
                reason=self._options.reason,
            )

        asked = self._installed.requests(self._alias, "move")
        asked = [move for move in asked if move["version"] == number]
        change = self._ask("change" if before else "add", summary, asked, run)
        if before and number and not asked:
            effects = self._registry.consequences(self._name, self._alias, "move", number)
            change.details = list(dict.fromkeys([*change.details, *effects]))
        change.moves = True
        return change

    def _ask(
        self, action: Action, summary: str, asked: list[Data], run: Callable[[], object]
    ) -> Change:
        """Return a change that may need approval. `asked` has the request, if there is one."""
        if asked:
            details = [f"Move {asked[0]['id']} asks for that already, and awaits approval."]
            return Change("wait", self._subject, summary, lambda: asked[0], details)
        protected = self._now.get("protected") or (self._spec.protected and action == "change")
        details = ["Nothing changes until a second person approves."] * bool(protected)
        return Change(action, self._subject, summary, run, details)

    def _call(self, method: str) -> Callable[[], object]:
        return partial(
            getattr(self._registry, method), self._name, self._alias, self._options.reason
        )


def terms_of(requirement: Data) -> RequirementTerms:
    return parse_terms({name: requirement[name] for name in RequirementTerms.__struct_fields__})
