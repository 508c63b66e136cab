"""Defines a plan, which is a list of changes, and carries one out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from batchline.core.errors import BatchlineError, Conflict

# `wait` stands for what an earlier run began: an inspection, or a request for approval.
Action = Literal["add", "change", "remove", "wait"]
Outcome = Literal["planned", "done", "awaiting", "skipped", "failed"]


@dataclass(frozen=True)
class ApplyOptions:
    """The flags of `batchline apply`."""

    reason: str = ""
    allow_breaking: bool = False
    trust_code: bool = False
    prune: bool = False
    prune_versions: bool = False
    prune_models: bool = False
    timeout: float | None = None
    # It is told why a version is still pending, and what its inspection noted.
    report: Callable[[str], object] = print


@dataclass
class Change:
    """One step of a plan. Its `subject` is NAME, NAME@N or NAME@ALIAS."""

    action: Action
    subject: str
    summary: str
    # Makes the change. It returns the move, if that may await approval.
    run: Callable[[], object]
    details: Sequence[str] = ()
    # What a pipeline calls. It is skipped if one of these has failed, or has yet to move.
    needs: Collection[str] = ()
    # Whether callers of `subject` get another version by it.
    moves: bool = False
    outcome: Outcome = "planned"
    message: str = ""

    @property
    def model(self) -> str:
        return self.subject.partition("@")[0]


@dataclass
class Plan:
    """What it takes to make an installation match a spec, in order."""

    changes: list[Change] = field(default_factory=list)
    # These come last, and only if all else is done.
    deletions: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes + self.deletions)

    def carry_out(self) -> Iterator[Change]:
        """Make the changes, and yield each with its outcome.

        A failure ends the changes of its model and of the pipelines that call it. Others go on.
        """
        held_up: dict[str, str] = {}
        for change in self.changes:
            needs = (change.model, *change.needs, *(ref.partition("@")[0] for ref in change.needs))
            if cause := next((held_up[each] for each in needs if each in held_up), ""):
                change.outcome, change.message = "skipped", cause
                held_up[change.model] = cause
            else:
                _attempt(change)
            if change.outcome == "failed":
                held_up[change.model] = f"a change of {change.model} failed"
            elif change.outcome == "awaiting" and change.moves:
                held_up[change.subject] = f"apply again once {change.subject} has moved"
            yield change
        if all(change.outcome == "done" for change in self.changes):
            yield from self._delete()
            return
        for change in self.deletions:
            change.outcome, change.message = "skipped", "deletions wait until all else is done"
            yield change

    def _delete(self) -> Iterator[Change]:
        """Delete in rounds, since what a pipeline calls can go only after the pipeline."""
        left = self.deletions
        while True:
            refused = []
            for change in left:
                if isinstance(_attempt(change), Conflict):
                    refused.append(change)
                else:
                    yield change
            if len(refused) == len(left):
                yield from refused
                return
            left = refused


def _attempt(change: Change) -> BatchlineError | None:
    try:
        result = change.run()
    except BatchlineError as error:
        change.outcome, change.message = "failed", str(error)
        return error
    change.outcome, change.message = "done", result if isinstance(result, str) else ""
    if isinstance(result, dict) and result.get("status") == "awaiting":
        change.outcome = "awaiting"
        change.message = (
            f"a second person runs: batchline alias approve {change.model} {result['id']}"
        )
    return None
