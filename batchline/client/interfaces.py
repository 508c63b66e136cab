"""Defines the interfaces that commands work through, whether on this home or on a server.

Each has two implementations. The remote one is in this package and calls the HTTP API. The local
one lives with the code that it calls, and needs Django. A command uses the remote one when
BATCHLINE_URL is set.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol, TypedDict

from batchline.core.config.version_config import VersionConfig
from batchline.core.metadata import Registration, TagFilter

if TYPE_CHECKING:
    # Python 3.10 lacks these.
    from typing import Required, Unpack

# A model, version, key or the like, with the fields that the management API returns for it.
Data = dict[str, Any]


class ModelEdit(TypedDict, total=False):
    """The changes that `edit_model` takes. A tag whose value is None is removed."""

    description: str | None
    tags: Mapping[str, str | None]
    add_other_names: list[str]
    remove_other_names: list[str]
    # An empty name is no team.
    team: str | None
    # The teams whose pipelines may call the model, in place of those that may now.
    shared_with: list[str] | None


class VersionEdit(TypedDict, total=False):
    """The changes that `edit_version` takes. `config` holds only the keys to change."""

    config: Required[Mapping[str, Any]]
    new_version: Required[bool]
    trust_code: Required[bool]
    description: str | None
    tags: Mapping[str, str | None]
    metrics: Mapping[str, float | None]
    params: Mapping[str, Any]
    remove_params: Sequence[str]
    parent: str | None


class CollectOptions(TypedDict, total=False):
    """The options that `collect` takes."""

    dry_run: bool
    older_than_hours: int


class RollbackOptions(TypedDict, total=False):
    """The options that `roll_back` takes. An `expected_version` of 0 means "no such alias"."""

    reason: str
    expected_version: int


class MoveOptions(RollbackOptions, total=False):
    """The options that `set_alias` takes."""

    allow_breaking: bool


class KeyLimits(TypedDict, total=False):
    """The limits of an API key. None, or no models, means no limit."""

    models: Sequence[str]
    team: str | None
    all_teams: bool
    rate: int | None
    expires_at: datetime | None


class KeyOptions(KeyLimits, total=False):
    """The options that `create_key` takes."""

    scope: str
    signing: bool
    may_trust_code: bool
    may_approve: bool
    may_read_log: bool
    owner: str


class RotationOptions(TypedDict, total=False):
    """The options that `rotate_key` takes."""

    grace_hours: int


class Registry(Protocol):
    """Manages models, versions, aliases, API keys and webhooks.

    `LocalRegistry` and `RemoteRegistry` implement it, return the same data, and raise the same
    BatchlineErrors. `name` is a model's, except in the calls for teams, keys and webhooks.
    A call that
    returns a move first waits until the move is live or awaits approval.
    """

    def models(self, tags: TagFilter = ()) -> list[Data]:
        """List the models that have all of `tags`: a dict, or NAME or NAME=VALUE for each."""

    def model(self, name: str) -> Data:
        """Return a model with its description, tags, aliases and other names."""

    def create_model(self, name: str, team: str = "") -> Data:
        """Create a model that has no version yet. Raise Conflict if the name is taken."""

    def edit_model(self, name: str, **changes: Unpack[ModelEdit]) -> Data:
        """Change a model's description, tags, other names, team or sharing, and return it."""

    def name_changes(self, name: str) -> list[Data]:
        """List who gave a model its other names and who removed them, newest first."""

    def team_changes(self, name: str) -> list[Data]:
        """List who moved a model to another team, shared it or ended that, newest first."""

    def delete_model(self, name: str) -> None:
        """Delete a model with its versions, files and aliases. Its history is archived."""

    def import_records(self, name: str) -> dict[str, Data]:
        """Return what imports have remembered of a model, by key."""

    def set_import_record(self, name: str, key: str, record: Data) -> None:
        """Create or replace one of a model's import records."""

    def add_version(
        self,
        name: str,
        folder: Path,
        config: VersionConfig,
        *,
        origin: str,
        trust_code: bool,
        progress: Callable[[int], object],
        registration: Registration,
    ) -> Data:
        """Store the files in `folder` as the model's next version, and return that version.

        It does not wait for the inspection. `origin` says where the files came from, and
        `progress` is called with the number of bytes in each piece that is stored or sent. If
        `registration` finds an earlier version, that one is returned, as `unchanged`.
        """

    def versions(self, name: str, tags: TagFilter = ()) -> list[Data]:
        """List summaries of the model's versions that have all of `tags`, newest first."""

    def version(self, name: str, number: int) -> Data:
        """Return one version in full, with its status, config and signature."""

    def read_file(self, name: str, number: int, path: str) -> Generator[bytes, None, None]:
        """Yield one of a version's files in pieces. The caller checks its digest."""

    def sample(self, name: str, number: int) -> Data:
        """Return what a version keeps of its example, or raise NotFound."""

    def lineage(self, name: str, number: int) -> Data:
        """Return where a version came from."""

    def logs(self, name: str, target: str | int, after: str = "", limit: int | None = None) -> Data:
        """Return the lines of a version's log after a cursor, or only the last `limit` of them.

        `target` is a version's number or an alias.
        """

    def edit_version(self, name: str, number: int, **changes: Unpack[VersionEdit]) -> Data:
        """Change a version, and return the version that has the changes.

        That is a new one if `new_version` is set, or if a key cannot be changed in place.
        """

    def delete_version(self, name: str, number: int) -> None:
        """Delete a version that nothing uses, and its files unless another version has them."""

    def start_optimization(
        self,
        name: str,
        number: int,
        data: Path | None,
        allow_loss: bool,
        options: Mapping[str, str],
    ) -> Data:
        """Ask a worker to optimize a version, without waiting. `options` say how to read `data`."""

    def optimization(self, name: str, optimization: int) -> Data:
        """Return an optimization by its id, with its progress or its report."""

    def cancel_optimization(self, name: str, optimization: int) -> Data:
        """Stop an optimization unless it has ended, and return it."""

    def collect(self, **options: Unpack[CollectOptions]) -> Data:
        """Delete the artifacts that no version uses, and return their list and total size."""

    def aliases(self, name: str, at: datetime | None = None) -> list[Data]:
        """List the model's aliases, as they are now or as they were at the time `at`."""

    def moves(
        self, name: str, alias: str = "", status: str = "", deleted: bool = False
    ) -> list[Data]:
        """List the moves of one alias or of all, newest first.

        With `deleted`, list the archived moves of deleted models that had this name.
        """

    def set_alias(self, name: str, alias: str, number: int, **options: Unpack[MoveOptions]) -> Data:
        """Move an alias to a version, through the gate, and return the move."""

    def roll_back(self, name: str, alias: str, **options: Unpack[RollbackOptions]) -> Data:
        """Undo an alias's latest move, and return the move that does so."""

    def consequences(
        self, name: str, alias: str, action: str, version: int | None = None
    ) -> list[str]:
        """Return what an action on an alias would do, a sentence for each effect."""

    def remove_alias(self, name: str, alias: str, reason: str = "") -> None:
        """Remove an alias. Its history stays."""

    def protect(self, name: str, alias: str, reason: str = "") -> Data:
        """Make an alias's moves need a second person's approval. This takes effect at once."""

    def pin_steps(self, name: str, alias: str, reason: str = "") -> Data:
        """Make a protected alias pin its pipelines' steps, so that they follow no alias."""

    def unprotect(self, name: str, alias: str, reason: str = "") -> Data:
        """Ask to lift an alias's protection, and return the move, which awaits approval."""

    def requirements(self, name: str, alias: str = "") -> list[Data]:
        """List the requirements of one alias, or of all of the model's."""

    def add_requirement(self, name: str, alias: str, **fields: Any) -> Data:
        """Add a requirement to an alias, and return it. `fields` are its terms and a `reason`."""

    def remove_requirement(self, name: str, requirement: int, reason: str = "") -> Data:
        """Remove a requirement by its id, and return the move, which may await approval."""

    def decide(self, name: str, move: int, verdict: str, comment: str = "") -> Data:
        """Approve, reject or withdraw a move, and return it. `verdict` is one of those verbs."""

    def challenger(self, name: str, alias: str, kind: str) -> Data:
        """Return an alias's challenger of a `kind`, "canary" or "shadow", or raise NotFound."""

    def set_challenger(self, name: str, alias: str, kind: str, **fields: Any) -> Data:
        """Start or change a challenger, and return the move.

        `fields` are `version`, `reason`, `allow_breaking` and those of the kind's policy.
        """

    def stop_challenger(self, name: str, alias: str, kind: str, reason: str) -> None:
        """Stop an alias's canary or shadow."""

    def comparison(self, name: str, champion: str, challenger: str) -> Data:
        """Return how a shadow did against its champion. Each is a version number or an alias."""

    def forget_comparison(self, name: str, champion: str, challenger: str) -> None:
        """Delete a comparison, and the inputs that it kept."""

    def teams(self) -> list[Data]:
        """List the teams that are within reach, with their members."""

    def create_team(self, name: str) -> Data:
        """Create a team. A group of that name becomes the team, with its members."""

    def edit_team(
        self, name: str, add_members: Sequence[str] = (), remove_members: Sequence[str] = ()
    ) -> Data:
        """Add and remove a team's members, by their user names, and return the team."""

    def delete_team(self, name: str) -> None:
        """Delete a team that has no model and no key in use."""

    def keys(self, revoked: bool = False) -> list[Data]:
        """List the API keys that are not revoked, or else those that are."""

    def create_key(self, name: str, **options: Unpack[KeyOptions]) -> Data:
        """Create an API key, and return it with its secret, which cannot be read again.

        Only the local registry lets the caller name an `owner`.
        """

    def edit_key(self, name: str, **changes: Unpack[KeyLimits]) -> Data:
        """Change the limits that are named, and return the key."""

    def rotate_key(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        """Give a key a new secret, and return both. The old secret works for `grace_hours`."""

    def revoke_key(self, name: str) -> None:
        """Stop a key from working, at once."""

    def webhooks(self) -> list[Data]:
        """List the webhooks."""

    def add_webhook(self, name: str, url: str, models: Sequence[str] = ()) -> Data:
        """Add a webhook that is told about the moves of `models`, or of all if none is named.

        Return it with its secret, which cannot be read again.
        """

    def rotate_webhook(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        """Give a webhook a new secret, and return both. The old one signs for `grace_hours`."""

    def remove_webhook(self, name: str) -> None:
        """Delete a webhook."""


class JobService(Protocol):
    """Runs files as jobs for `batchline predict`. `LocalJobs` and `RemoteJobs` implement it."""

    def create(self, ref: str, path: Path | str, **options: Any) -> Mapping[str, Any]:
        """Start a job that runs a file or a folder on `ref`. `options` are the API's fields."""

    def get(self, job_id: str, /) -> Mapping[str, Any]:
        """Return a job with its status and progress."""

    def cancel(self, job_id: str, /) -> Mapping[str, Any]:
        """Cancel a job, and return it."""

    def download(self, job_id: str, target: Path | IO[bytes], /) -> None:
        """Write a finished job's output. At a path, the file appears whole or not at all."""


class TuningSubject(Protocol):
    """A version that `batchline tune` times. `LocalSubject` and `RemoteSubject` implement it."""

    # The version, as MODEL@NUMBER.
    name: str
    # The largest batch that can be timed.
    most_items: int
    # The threads that it runs with now, or None if they cannot be set.
    threads: int | None
    # Phrases for the report: which inputs were timed, and where.
    inputs: str
    where: str

    def thread_counts(self) -> list[int | None]:
        """Return the thread counts that are worth trying."""

    def load(self, threads: int | None) -> Callable[[int], Callable[[], object]]:
        """Load the version. Return a function that, given a size, prepares a batch to be run."""

    def apply(self, changes: dict[str, Any]) -> str:
        """Apply changes to the config, and return the MODEL@NUMBER that has them."""
