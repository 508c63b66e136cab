"""Implements the `Registry` interface on this home's database, for the commands."""

import getpass
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack, cast

from msgspec.structs import replace

from batchline.client.interfaces import (
    CollectOptions,
    Data,
    KeyLimits,
    KeyOptions,
    ModelEdit,
    Registry,
    RotationOptions,
)
from batchline.core.config.inferred import inferred_settings
from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig
from batchline.core.metadata import Registration, TagFilter, VersionMetadata, tag_conditions
from batchline.core.names import Ref
from registry.artifacts import collection, downloads
from registry.auth import keys
from registry.auth.people import person_of
from registry.changes import announce_change
from registry.deliveries import webhooks
from registry.models import AliasMove, Webhook
from registry.queries import describe, listing
from registry.releases import (
    aliases,
    approvals,
    challengers,
    consequences,
    evidence,
    history,
    requirements,
)
from registry.releases.consequences import Action
from registry.sources import prepare
from registry.teams import teams
from registry.versions import edits, import_records, optimizations, publish, samples
from registry.versions.lineage import lineage_of
from registry.versions.logs import read_log
from registry.versions.resolve import find_model, find_version


class LocalRegistry(Registry):
    """Manages the registry by calling its functions in this process.

    Anyone who can open the home may do everything, so nothing here checks a permission. Changes are
    recorded under the name of the operating system's user.
    """

    def __init__(self) -> None:
        try:
            self._who = f"cli:{getpass.getuser()}"
        except (KeyError, OSError):  # A container's user may have no name.
            self._who = "cli"

    def models(self, tags: TagFilter = ()) -> list[Data]:
        return [dict(describe.describe_model(row)) for row in listing.models(tag_conditions(tags))]

    def model(self, name: str) -> Data:
        return dict(describe.describe_model(find_model(name)))

    def create_model(self, name: str, team: str = "") -> Data:
        return dict(describe.describe_model(publish.create_model(name, team=team)))

    def edit_model(self, name: str, **changes: Unpack[ModelEdit]) -> Data:
        model = edits.edit_model(find_model(name), edited_by=self._who, **changes)
        return dict(describe.describe_model(model))

    def name_changes(self, name: str) -> list[Data]:
        return [dict(describe.describe_name_change(row)) for row in listing.name_changes(name)]

    def team_changes(self, name: str) -> list[Data]:
        return [dict(describe.describe_team_change(row)) for row in listing.team_changes(name)]

    def delete_model(self, name: str) -> None:
        edits.delete_model(find_model(name), self._who)

    def import_records(self, name: str) -> dict[str, Data]:
        rows = map(import_records.describe_record, find_model(name).import_records.all())
        return {row["name"]: row["record"] for row in rows}

    def set_import_record(self, name: str, key: str, record: Data) -> None:
        import_records.set_record(find_model(name), key, record)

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
        # As a server does with an upload.
        with prepare([folder], config) as prepared:
            inferred = registration.inferred + inferred_settings(config, prepared.config)
            version = publish.create_version(
                name,
                prepared.folder,
                prepared.config,
                trust_code=trust_code,
                created_by=self._who,
                source=origin,
                progress=progress,
                registration=replace(registration, inferred=inferred),
            )
        return dict(describe.describe_registered(version))

    def versions(self, name: str, tags: TagFilter = ()) -> list[Data]:
        rows = listing.versions(name, tag_conditions(tags))
        return [dict(describe.summarize_version(row)) for row in rows]

    def version(self, name: str, number: int) -> Data:
        version = find_version(Ref(name, number))
        if version.status == version.Status.READY:
            # The caller will now use it, perhaps before the worker's own announcement.
            announce_change()
        return dict(describe.describe_version(version))

    def read_file(self, name: str, number: int, path: str) -> Generator[bytes, None, None]:
        return downloads.open_file(find_version(Ref(name, number)), path)

    def sample(self, name: str, number: int) -> Data:
        return dict(to_data(samples.sample_of(find_version(Ref(name, number)))))

    def lineage(self, name: str, number: int) -> Data:
        return dict(lineage_of(find_version(Ref(name, number))))

    def logs(self, name: str, target: str | int, after: str = "", limit: int | None = None) -> Data:
        return dict(read_log(find_version(Ref(name, target)), after, limit))

    def edit_version(
        self,
        name: str,
        number: int,
        *,
        config: Mapping[str, Any],
        new_version: bool,
        trust_code: bool,
        parent: str | None = None,
        **metadata: Any,
    ) -> Data:
        row = find_version(Ref(name, number))
        edited = edits.edit_version(
            row,
            config,
            edited_by=self._who,
            as_new=new_version,
            trust_code=trust_code,
            metadata=VersionMetadata(**metadata),
            parent=parent,
        )
        return dict(describe.describe_version(edited))

    def delete_version(self, name: str, number: int) -> None:
        edits.delete_version(find_version(Ref(name, number)))

    def start_optimization(
        self,
        name: str,
        number: int,
        data: Path | None,
        allow_loss: bool,
        options: Mapping[str, str],
    ) -> Data:
        row = optimizations.request_optimization(
            find_version(Ref(name, number)),
            data,
            options=options,
            allow_loss=allow_loss,
            may_trust_code=True,
            created_by=self._who,
        )
        return dict(describe.describe_optimization(row))

    def optimization(self, name: str, optimization: int) -> Data:
        row = optimizations.find_optimization(find_model(name), optimization)
        return dict(describe.describe_optimization(row))

    def cancel_optimization(self, name: str, optimization: int) -> Data:
        optimizations.cancel(optimizations.find_optimization(find_model(name), optimization))
        return self.optimization(name, optimization)

    def collect(self, **options: Unpack[CollectOptions]) -> Data:
        return dict(collection.collect(**options))

    def aliases(self, name: str, at: datetime | None = None) -> list[Data]:
        return [dict(describe.describe_alias(row)) for row in listing.aliases(name, at)]

    def moves(
        self, name: str, alias: str = "", status: str = "", deleted: bool = False
    ) -> list[Data]:
        if deleted:
            return [row.entry for row in listing.archived_moves(name, alias, status)]
        return [dict(describe.describe_move(row)) for row in listing.moves(name, alias, status)]

    def set_alias(
        self,
        name: str,
        alias: str,
        number: int,
        *,
        reason: str = "",
        allow_breaking: bool = False,
        expected_version: int | None = None,
    ) -> Data:
        return _outcome(
            aliases.request_move(
                name,
                alias,
                number,
                self._who,
                reason=reason,
                allow_breaking=allow_breaking,
                expected=expected_version,
            )
        )

    def roll_back(
        self, name: str, alias: str, *, reason: str = "", expected_version: int | None = None
    ) -> Data:
        return _outcome(
            aliases.request_rollback(
                name, alias, self._who, reason=reason, expected=expected_version
            )
        )

    def consequences(
        self, name: str, alias: str, action: str, version: int | None = None
    ) -> list[str]:
        return consequences.of_action(find_model(name), alias, cast(Action, action), version)

    def remove_alias(self, name: str, alias: str, reason: str = "") -> None:
        aliases.remove_alias(name, alias, self._who, reason)

    def protect(self, name: str, alias: str, reason: str = "") -> Data:
        return _outcome(approvals.protect(name, alias, self._who, reason))

    def pin_steps(self, name: str, alias: str, reason: str = "") -> Data:
        return _outcome(approvals.pin_steps(name, alias, self._who, reason))

    def unprotect(self, name: str, alias: str, reason: str = "") -> Data:
        return _outcome(approvals.request_unprotect(name, alias, self._who, reason))

    def requirements(self, name: str, alias: str = "") -> list[Data]:
        rows = requirements.of_model(name, alias)
        return [dict(requirements.describe_requirement(row)) for row in rows]

    def add_requirement(self, name: str, alias: str, **fields: Any) -> Data:
        row = requirements.add(name, alias, self._who, **fields)
        return dict(requirements.describe_requirement(row))

    def remove_requirement(self, name: str, requirement: int, reason: str = "") -> Data:
        return _outcome(requirements.request_removal(name, requirement, self._who, reason))

    def decide(self, name: str, move: int, verdict: str, comment: str = "") -> Data:
        row = history.find_move(find_model(name), move)
        approvals.VERDICTS[verdict](row, self._who, comment)
        return _outcome(row) if verdict == "approve" else dict(describe.describe_move(row))

    def teams(self) -> list[Data]:
        return [dict(teams.describe_team(row)) for row in teams.list_teams()]

    def create_team(self, name: str) -> Data:
        return dict(teams.describe_team(teams.create_team(name)))

    def edit_team(
        self, name: str, add_members: Sequence[str] = (), remove_members: Sequence[str] = ()
    ) -> Data:
        teams.change_members(team := teams.find_team(name), add_members, remove_members)
        return dict(teams.describe_team(team))

    def delete_team(self, name: str) -> None:
        teams.delete_team(teams.find_team(name))

    def keys(self, revoked: bool = False) -> list[Data]:
        return [dict(describe.describe_key(row)) for row in listing.keys(revoked)]

    def create_key(self, name: str, **options: Unpack[KeyOptions]) -> Data:
        options.setdefault("owner", person_of(self._who))
        return dict(describe.describe_new_key(*keys.create_key(name, **options)))

    def edit_key(self, name: str, **changes: Unpack[KeyLimits]) -> Data:
        return dict(describe.describe_key(keys.edit_key(keys.find_key(name), changes)))

    def rotate_key(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        return dict(describe.describe_new_key(*keys.rotate_key(keys.find_key(name), **options)))

    def revoke_key(self, name: str) -> None:
        keys.revoke_key(name)

    def webhooks(self) -> list[Data]:
        return [dict(describe.describe_webhook(row)) for row in Webhook.objects.all()]

    def add_webhook(self, name: str, url: str, models: Sequence[str] = ()) -> Data:
        webhook = webhooks.add_webhook(name, url, models, self._who)
        return dict(describe.describe_new_webhook(webhook))

    def rotate_webhook(self, name: str, **options: Unpack[RotationOptions]) -> Data:
        return dict(describe.describe_new_webhook(webhooks.rotate_webhook(name, **options)))

    def remove_webhook(self, name: str) -> None:
        webhooks.find_webhook(name).delete()

    def challenger(self, name: str, alias: str, kind: str) -> Data:
        return dict(evidence.describe_challenger(challengers.find_challenger(name, alias, kind)))

    def set_challenger(self, name: str, alias: str, kind: str, **fields: Any) -> Data:
        return _outcome(challengers.request_challenger(name, alias, kind, self._who, **fields))

    def stop_challenger(self, name: str, alias: str, kind: str, reason: str) -> None:
        challengers.stop_challenger(name, alias, kind, self._who, reason)

    def comparison(self, name: str, champion: str, challenger: str) -> Data:
        return dict(evidence.compare(*evidence.find_pair(name, champion, challenger)))

    def forget_comparison(self, name: str, champion: str, challenger: str) -> None:
        evidence.forget(*evidence.find_pair(name, champion, challenger))


def _outcome(move: AliasMove) -> Data:
    """Wait until the move is live or awaits approval, and describe it."""
    return dict(describe.describe_move(aliases.wait_for_move(move)))
