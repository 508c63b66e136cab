"""Turns registry rows into the plain data that the management API returns and the CLI reads."""

from datetime import datetime
from typing import Annotated, Any, TypedDict

import msgspec

from batchline.core.config.options import to_data
from batchline.core.config.requirements import without_credentials
from batchline.core.versions import why_keys_apart
from registry.models import (
    Alias,
    AliasMove,
    ApiKey,
    ModelVersion,
    NameChange,
    Optimization,
    Proof,
    RegisteredModel,
    StoredSample,
    TeamChange,
    Webhook,
)
from registry.versions.choices import choices_of, given_settings
from registry.versions.pools import why_unserved
from registry.versions.samples import whole_error

Data = dict[str, Any]
# A time in a reply: ISO 8601 text, which the OpenAPI schema marks as such.
Time = Annotated[str, msgspec.Meta(extra_json_schema={"format": "date-time"})]


class ModelData(TypedDict):
    """A registered model. `aliases` maps each alias to the number of its version."""

    name: str
    description: str
    tags: dict[str, str]
    aliases: dict[str, int]
    other_names: list[str]
    team: str | None
    shared_with: list[str]
    created_at: Time


class NameChangeData(TypedDict):
    """A record that the other name `name` was `added` to a model, or `removed` from it."""

    name: str
    change: str
    changed_by: str
    changed_at: Time


class TeamChangeData(TypedDict):
    """A record of a model's move or change of sharing, with the teams that it had afterwards."""

    previous_team: str | None
    team: str | None
    shared_with: list[str]
    changed_by: str
    changed_at: Time


class VersionSummary(TypedDict):
    """A version as lists show it, without its config and files."""

    model: str
    version: int
    status: str
    error: str | None
    aliases: list[str]
    digest: str | None
    pool: str
    trusted: bool
    description: str
    tags: dict[str, str]
    metrics: dict[str, float]
    params: Data
    parent: str | None
    created_by: str
    created_at: Time


class ArtifactData(TypedDict):
    """The stored files of a version, with their digest, total size and source."""

    digest: str
    size: int
    source: str
    files: list[Data]


class LockData(TypedDict):
    """The Python and the exact packages of a version's environment."""

    python: str
    packages: list[str]


class ProofData(TypedDict):
    """What a version's answers were recorded with, and what a worker that differs last found."""

    python: str
    packages: dict[str, str]
    device: str
    items: int
    random_outputs: list[str]
    changing_outputs: list[str]
    recorded_at: Time
    last_check: str | None


class SampleSummary(TypedDict):
    """How many training rows a version keeps, and for how many it has its library's answer."""

    rows: int
    answers: int


class OptimizationData(TypedDict):
    """A search for a faster form of the version `original`. `version` is the one that it made."""

    id: int
    model: str
    original: int
    allow_loss: bool
    status: str
    progress: str | None
    warning: str | None
    error: str | None
    report: Data | None
    version: int | None
    created_by: str
    created_at: Time
    finished_at: Time | None


class EvaluationSummary(TypedDict):
    """The evaluation that gave a version its metrics `prefix/name`, and its data set's SHA-256."""

    id: str
    prefix: str
    dataset: str
    digest: str
    label: str
    metrics: dict[str, float]


class GivenData(TypedDict):
    """What a version was given, before its inspection: settings, and its sample's digest."""

    settings: Data
    sample: str | None


class VersionData(VersionSummary):
    """A version in full. Both signatures are null until the version is ready."""

    signature: Data | None
    model_signature: Data | None
    config: Data
    given: GivenData
    pins: dict[str, str]
    runs_alone: str | None
    keys_apart: str | None
    warning: str | None
    notes: list[str]
    lock: LockData | None
    proof: ProofData | None
    sample: SampleSummary | None
    optimization: OptimizationData | None
    evaluations: list[EvaluationSummary]
    artifact: ArtifactData | None


class RegisteredData(VersionData):
    """The version that a registration gave. If it is `unchanged`, it existed already."""

    unchanged: bool


class AliasData(TypedDict):
    """An alias and the number of the version that it points at."""

    model: str
    alias: str
    version: int
    protected: bool
    pins_steps: bool


class MoveData(TypedDict):
    """An entry in an alias's history: a move, or another change of the alias."""

    id: int
    model: str
    alias: str
    kind: str
    summary: str
    version: int | None
    previous_version: int | None
    rollback: bool
    challenger: int | None
    details: Data
    status: str
    error: str | None
    reason: str
    breaking: list[str]
    requested_by: str
    decided_by: str | None
    comment: str
    created_at: Time
    decided_at: Time | None
    finished_at: Time | None


class WarmingData(TypedDict):
    """The result of loading a move's version on one worker."""

    worker: str
    status: str
    error: str | None


class MoveDetail(MoveData):
    """A move, with the result of its gate on each worker."""

    workers: list[WarmingData]


class OldSecretData(TypedDict):
    """A secret that a rotation replaced, and that stays valid for a while."""

    valid_until: Time
    last_used_at: Time | None


class KeyData(TypedDict):
    """An API key, without its secret."""

    name: str
    status: str
    prefix: str
    scope: str
    models: list[str]
    team: str | None
    all_teams: bool
    signing: bool
    may_trust_code: bool
    may_approve: bool
    may_read_log: bool
    owner: str | None
    rate: int | None
    expires_at: Time | None
    last_used_at: Time | None
    old_secrets: list[OldSecretData]
    revoked_at: Time | None
    created_at: Time


class NewKeyData(KeyData):
    """An API key that was just created or rotated. `key` is its secret, shown only once."""

    key: str


class WebhookData(TypedDict):
    """A webhook that is called when an alias changes.

    Without `own_secret`, it has the secret that it once shared with callbacks. Old secrets sign
    too, until the times in `old_secrets_until`.
    """

    name: str
    url: str
    models: list[str]
    own_secret: bool
    old_secrets_until: list[Time]
    created_by: str
    created_at: Time


class NewWebhookData(WebhookData):
    """A webhook with its new secret, which is not shown again."""

    secret: str


def describe_model(model: RegisteredModel) -> ModelData:
    return {
        "name": model.name,
        "description": model.description,
        "tags": model.tags,
        "aliases": {alias.name: alias.version.number for alias in model.aliases.all()},
        "other_names": [row.name for row in model.other_names.all()],
        "team": model.team.name if model.team else None,
        "shared_with": [team.name for team in model.shared_with.all()],
        "created_at": describe_time(model.created_at),
    }


def describe_name_change(row: NameChange) -> NameChangeData:
    return {
        "name": row.name,
        "change": row.change,
        "changed_by": row.changed_by,
        "changed_at": describe_time(row.changed_at),
    }


def describe_team_change(row: TeamChange) -> TeamChangeData:
    return {
        "previous_team": row.previous_team or None,
        "team": row.team or None,
        "shared_with": row.shared_with,
        "changed_by": row.changed_by,
        "changed_at": describe_time(row.changed_at),
    }


def summarize_version(version: ModelVersion) -> VersionSummary:
    """Describe a version without its config and files, which can be large."""
    return {
        "model": version.model.name,
        "version": version.number,
        "status": version.status,
        "error": version.error or None,
        "aliases": sorted(alias.name for alias in version.aliases.all()),
        "digest": str(version.artifact) if version.artifact else None,
        "pool": version.pool,
        "trusted": version.trusted,
        "description": version.description,
        "tags": version.tags,
        # PostgreSQL keeps keys in an order of its own.
        "metrics": dict(sorted(version.metrics.items())),
        "params": dict(sorted(version.params.items())),
        "parent": version.parent or None,
        "created_by": version.created_by,
        "created_at": describe_time(version.created_at),
    }


def describe_version(version: ModelVersion) -> VersionData:
    """Describe a version in full, for a caller who may manage it."""
    config, inspection, artifact = version.config, version.inspection, version.artifact
    ready = version.status == ModelVersion.Status.READY
    made_by = version.made_by.order_by("pk").last()
    return {
        **summarize_version(version),
        "error": whole_error(version) or None,
        "signature": to_data(inspection.caller_signature) if ready else None,
        "model_signature": to_data(config.signature) if ready else None,
        "config": to_data(config) | {"batching": config.batching.whole()},
        "given": {
            "settings": given_settings(version),
            "sample": choices_of(version).sample or None,
        },
        "pins": inspection.graph.pins if inspection.graph else {},
        "runs_alone": inspection.runs_alone or None,
        "keys_apart": why_keys_apart(config.batching, inspection) or None,
        "warning": why_unserved(version.pool) if artifact else None,
        "notes": list(inspection.notes),
        "lock": describe_lock(version),
        "proof": describe_proof(version),
        "sample": describe_sample(version),
        "optimization": describe_optimization(made_by) if made_by else None,
        "evaluations": [
            {
                "id": each.uid,
                "prefix": each.prefix,
                "dataset": each.dataset_name,
                "digest": each.digest,
                "label": each.label,
                "metrics": dict(sorted(each.metrics.items())),
            }
            for each in version.latest_evaluations()
        ],
        "artifact": None
        if artifact is None
        else {
            "digest": str(artifact),
            "size": artifact.size,
            "source": artifact.source,
            "files": artifact.files,
        },
    }


def describe_registered(version: ModelVersion) -> RegisteredData:
    return {**describe_version(version), "unchanged": version.unchanged}


def describe_optimization(row: Optimization) -> OptimizationData:
    return {
        "id": row.pk,
        "model": row.model.name,
        "original": row.original_number,
        "allow_loss": row.allow_loss,
        "status": row.status,
        "progress": row.progress or None,
        "warning": why_unserved(row.original.pool) if row.is_open and row.original else None,
        "error": row.error or None,
        "report": msgspec.to_builtins(row.report),
        "version": row.version.number if row.version else None,
        "created_by": row.created_by,
        "created_at": describe_time(row.created_at),
        "finished_at": describe_time(row.finished_at) if row.finished_at else None,
    }


def describe_lock(version: ModelVersion) -> LockData | None:
    """Return a version's lock, with the credentials in its packages' URLs hidden."""
    if (lock := version.inspection.lock) is None:
        return None
    return {"python": lock.python, "packages": [*map(without_credentials, lock.packages)]}


def describe_proof(version: ModelVersion) -> ProofData | None:
    if (proof := Proof.of_ready().filter(version=version).first()) is None:
        return None
    return {
        "python": proof.python,
        "packages": dict(sorted(proof.packages.items())),
        "device": proof.device,
        "items": proof.items,
        "random_outputs": proof.random_outputs,
        "changing_outputs": proof.changing_outputs,
        "recorded_at": describe_time(proof.recorded_at),
        "last_check": proof.last_check or None,
    }


def describe_sample(version: ModelVersion) -> SampleSummary | None:
    counts = StoredSample.objects.filter(version=version, failure="").values_list("rows", "answers")
    return {"rows": found[0], "answers": found[1]} if (found := counts.first()) else None


def describe_alias(alias: Alias) -> AliasData:
    return {
        "model": alias.model.name,
        "alias": alias.name,
        "version": alias.version.number,
        "protected": alias.protected,
        "pins_steps": alias.pins_steps,
    }


def describe_move(move: AliasMove) -> MoveData:
    return {
        "id": move.pk,
        "model": move.model.name,
        "alias": move.alias,
        "kind": move.kind,
        "summary": move.summary,
        "version": None if move.is_removal else move.to_number or None,
        "previous_version": move.from_number,
        "rollback": move.is_rollback,
        "challenger": move.challenger,
        "details": move.details,
        "status": move.status,
        "error": move.error or None,
        "reason": move.reason,
        "breaking": move.breaking,
        "requested_by": move.requested_by,
        "decided_by": move.decided_by or None,
        "comment": move.comment,
        "created_at": describe_time(move.created_at),
        "decided_at": _time_if_any(move.decided_at),
        "finished_at": _time_if_any(move.finished_at),
    }


def detail_move(move: AliasMove) -> MoveDetail:
    """Describe a move, with the result of its gate on each worker."""
    workers: list[WarmingData] = [
        {"worker": row.worker, "status": row.status, "error": row.error or None}
        for row in move.warmings.all()
    ]
    return {**describe_move(move), "workers": workers}


def describe_key(key: ApiKey) -> KeyData:
    return {
        "name": key.name,
        "status": key.status,
        "prefix": key.prefix,
        "scope": key.scope,
        "models": key.model_names,
        "team": key.team.name if key.team else None,
        "all_teams": key.all_teams,
        "signing": key.signing,
        "may_trust_code": key.may_trust_code,
        "may_approve": key.may_approve,
        "may_read_log": key.may_read_log,
        "owner": key.owner or None,
        "rate": key.rate,
        "expires_at": _time_if_any(key.expires_at),
        "last_used_at": _time_if_any(key.last_used_at),
        "old_secrets": [
            {
                "valid_until": describe_time(old.valid_until),
                "last_used_at": _time_if_any(old.last_used_at),
            }
            for old in key.valid_old_secrets
        ],
        "revoked_at": _time_if_any(key.revoked_at),
        "created_at": describe_time(key.created_at),
    }


def describe_new_key(key: ApiKey, token: str) -> NewKeyData:
    return {**describe_key(key), "key": token}


def describe_webhook(webhook: Webhook) -> WebhookData:
    return {
        "name": webhook.name,
        "url": webhook.url,
        "models": webhook.model_names,
        "own_secret": webhook.own_secret,
        "old_secrets_until": [describe_time(old.valid_until) for old in webhook.valid_old_secrets],
        "created_by": webhook.created_by,
        "created_at": describe_time(webhook.created_at),
    }


def describe_new_webhook(webhook: Webhook) -> NewWebhookData:
    return {**describe_webhook(webhook), "secret": webhook.secret}


def describe_time(moment: datetime) -> str:
    """Format a time as ISO 8601, in whole seconds, with `Z` for UTC."""
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def _time_if_any(moment: datetime | None) -> str | None:
    return describe_time(moment) if moment else None
