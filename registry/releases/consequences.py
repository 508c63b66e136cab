"""Says what an action would do, before it is done, as sentences for the admin, the API and the CLI.

Nothing here changes or checks anything: the action itself may still be refused. The sentences hold
no figure that changes with traffic, so two lists differ only if the action would do something else.
"""

from collections.abc import Iterator
from typing import Literal

from batchline.core.errors import BadRequest
from batchline.core.names import LIVE, check_name
from registry.models import Alias, AliasMove, Challenger, ModelVersion, RegisteredModel, Requirement
from registry.releases import aliases
from registry.releases.challengers import find_challenger
from registry.releases.compatibility import breaking_changes
from registry.versions.pipelines import pipelines_needing, plan_of

Action = Literal[
    "move",
    "rollback",
    "remove",
    "protect",
    "pin",
    "unprotect",
    "canary",
    "canary_end",
    "shadow",
    "shadow_end",
]
_APPROVAL = "Nothing changes until a second person approves."
OF_REQUIRING = [
    "Each move and each canary of the alias must meet this first. A rollback need not.",
    "A canary that runs now is judged too, and ends if it fails.",
    "If the alias is protected, removing the requirement takes a second person.",
]


def of_action(
    model: RegisteredModel, name: str, action: Action, number: int | None = None
) -> list[str]:
    """Return what an action on an alias would do. A move, a canary and a shadow need `number`."""
    if number is None and action in ("move", *Challenger.Kind.values):
        raise BadRequest(f"a {action} needs one", "version")
    if action == "move" and not model.aliases.filter(name=check_name(name, "alias")).exists():
        made = f"The new alias {model}@{name} answers with version {number}."
        return [made, *_required(model, name, number)]
    alias = aliases.find_alias(model, name)
    asks = alias.protected and action in ("move", "canary", "unprotect")
    if action == "rollback":
        asks = aliases.rollback_needs_approval(alias)
    required = _required(model, name, number) if action in ("move", "canary") else []
    return [*[_APPROVAL] * asks, *_effects(alias, action, number or 0), *required]


def of_unrequiring(requirement: Requirement) -> list[str]:
    """Return what asking to remove a requirement would do."""
    return [*[_APPROVAL] * bool(requirement.protected_alias), _unrequired(requirement)]


def of_approval(move: AliasMove) -> list[str]:
    """Return what approving a request would do, which is nothing unless it awaits approval."""
    if move.status != AliasMove.Status.AWAITING:
        return []
    if move.kind == AliasMove.Kind.UNREQUIRE:
        return [*map(_unrequired, move.model.requirements.filter(pk=move.details["id"]))]
    alias = aliases.find_alias(move.model, move.alias)
    is_judged = move.changes_answers and not move.is_rollback
    required = _required(move.model, move.alias, move.candidate) if is_judged else []
    return [*_effects(alias, move.kind, move.candidate), *required]


def of_forgetting(champion: ModelVersion, challenger: ModelVersion) -> list[str]:
    """Return what deleting a comparison would do."""
    said = [
        f"All that shadows have measured of version {challenger.number} against version "
        f"{champion.number} is deleted for good, under every alias, with the inputs that were kept."
    ]
    shadows = challenger.challenges.filter(kind="shadow", alias__version=champion)
    return said + [f"{_upper(row)} goes on, and begins a new comparison." for row in shadows]


def of_deleting(row: RegisteredModel | ModelVersion) -> list[str]:
    """Return what deleting a model or a version would do to aliases."""
    if isinstance(row, RegisteredModel):
        return [line for alias in row.aliases.order_by("name") for line in _losses(alias)]
    return [
        f"{alias} can no longer be rolled back, since it was at this version before."
        for alias in row.model.aliases.order_by("name")
        if aliases.rollback_target(row.model, alias.name) == row.number
    ]


def _effects(alias: Alias, action: str, number: int) -> Iterator[str]:
    if action == "move":
        yield from _move(alias, number)
    elif action == "rollback":
        earlier = aliases.earlier_version(alias)
        yield from _move(alias, earlier.number)
        moves = alias.model.moves.filter(alias=alias.name, status__in=AliasMove.UNDER_WAY)
        for move in moves.filter(is_rollback=False):
            yield f"The move that is under way ({move.summary}) fails."
        for change in breaking_changes(alias.version.snapshot(), earlier.snapshot()):
            yield f"This may break callers: {change}."
    elif action == "remove":
        yield from _losses(alias)
        yield "Its history is kept, but an alias that takes its name cannot roll back into it."
        if alias.model.requirements.filter(alias=alias.name).exists():
            yield "Its requirements stay, and hold for an alias that takes its name."
    elif action == "protect":
        yield f"A second person must approve each move and each canary of {alias}."
        yield "Lifting the protection takes a second person too, so you cannot undo this alone."
        yield "Until then, nobody can remove the alias or delete its model."
        if alias.version.inspection.graph:
            yield "One person can still move the alias of a step, unless you also pin the steps."
    elif action == "pin":
        for version in aliases.versions_in_reach(alias):
            yield from _pins(version)
        yield f"Each pipeline that is proposed for {alias} is pinned when it is proposed."
        yield "Newer steps then take a new version of the pipeline, and a second person."
    elif action == "unprotect":
        yield f"One person alone can then move or remove {alias}."
        if alias.pins_steps:
            yield "It pins no further pipeline. Those that are pinned stay so."
    elif action in Challenger.Kind.values:
        if action == Challenger.Kind.CANARY:
            yield from _proposed_pins(alias, number)
        for row in alias.challengers.filter(kind=action):
            if row.version.number != number:
                yield f"{_running(row)} ends, since an alias has only one {action}."
            elif action == Challenger.Kind.CANARY:
                yield "The canary's counts start again from zero."
    else:
        yield from _stop(find_challenger(alias.model.name, alias.name, action.removesuffix("_end")))


def _required(model: RegisteredModel, alias: str, number: int | None) -> list[str]:
    return [
        f"First, version {number} must have {row.terms.in_words()}."
        for row in model.requirements.filter(alias=alias)
    ]


def _unrequired(row: Requirement) -> str:
    return f"A version can then get {row.model}@{row.alias} without {row.terms.in_words()}."


def _stop(row: Challenger) -> Iterator[str]:
    yield f"{_running(row)} ends at once."
    if row.kind == Challenger.Kind.SHADOW:
        yield "Its comparison is kept."
        return
    yield f"Version {row.alias.version.number} gets all requests, and the canary's counts are gone."
    if row.alias.protected:
        yield "Starting it again takes a second person."


def _move(alias: Alias, number: int) -> Iterator[str]:
    if number == alias.version.number:
        yield f"{alias} is at version {number} already, and stays there."
        return
    yield (
        f"Callers of {_names(alias)} get version {number} in place of version "
        f"{alias.version.number}, once it has passed the gate."
    )
    yield from _proposed_pins(alias, number)
    for pipeline in pipelines_needing(alias.model.name, alias.name):
        yield f"So does {pipeline}, which calls this alias."
    yield from _endings(alias)
    waiting = alias.model.moves.filter(alias=alias.name, status=AliasMove.Status.AWAITING)
    others = waiting.exclude(kind=AliasMove.Kind.MOVE, to_number=number)
    for move in others.order_by("pk"):
        yield f"The request of {move.requested_by} that awaits approval ({move.summary}) fails."


def _proposed_pins(alias: Alias, number: int) -> Iterator[str]:
    if alias.pins_steps and (version := alias.model.versions.filter(number=number).first()):
        yield from _pins(version)


def _pins(version: ModelVersion) -> Iterator[str]:
    if version.inspection.graph:
        steps = plan_of(version.snapshot()).steps
        listed = ", ".join(f"{path} to {ref}" for path, ref in steps.items())
        yield f"The steps of {version} are pinned for good, under any alias: {listed}."


def _losses(alias: Alias) -> Iterator[str]:
    yield f"Callers of {_names(alias)} get 404 at once."
    yield from _endings(alias)


def _endings(alias: Alias) -> list[str]:
    return [f"{_running(row)} ends." for row in alias.challengers.order_by("kind")]


def _names(alias: Alias) -> str:
    return f"{alias.model} and {alias}" if alias.name == LIVE else str(alias)


def _running(row: Challenger) -> str:
    return f"{_upper(row)}, version {row.version.number} at {row.terms['percent']:g}%,"


def _upper(row: Challenger) -> str:
    return f"The {row.kind} of {row.alias}"
