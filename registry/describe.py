"""Rows as the plain data that the management API replies with and the CLI reads."""

from datetime import datetime
from typing import Any

import msgspec

from batchline.core.options import to_data
from registry.models import Alias, AliasMove, ApiKey, ModelVersion, RegisteredModel
from registry.pools import why_unserved

Data = dict[str, Any]


def describe_model(model: RegisteredModel) -> Data:
    return {
        "name": model.name,
        "description": model.description,
        "aliases": {alias.name: alias.version.number for alias in model.aliases.all()},
        "created_at": _time(model.created_at),
    }


def summarize_version(version: ModelVersion) -> Data:
    """A version without its config and files, which can be large."""
    return {
        "model": version.model.name,
        "version": version.number,
        "status": version.status,
        "error": version.error or None,
        "aliases": sorted(alias.name for alias in version.aliases.all()),
        "pool": version.pool,
        "trusted": version.trusted,
        "created_by": version.created_by,
        "created_at": _time(version.created_at),
    }


def describe_version(version: ModelVersion) -> Data:
    config, findings, artifact = version.config, version.findings, version.artifact
    ready = version.status == ModelVersion.Status.READY
    return summarize_version(version) | {
        "signature": to_data(findings.caller_signature) if ready else None,
        "model_signature": to_data(config.signature) if ready else None,
        "config": to_data(config) | {"batching": msgspec.structs.asdict(config.batching)},
        "runs_alone": findings.runs_alone or None,
        "warning": why_unserved(version.pool) if artifact else None,
        "notes": list(findings.notes),
        "artifact": artifact
        and {
            "digest": str(artifact),
            "size": artifact.size,
            "source": artifact.source,
            "files": artifact.files,
        },
    }


def describe_alias(alias: Alias) -> Data:
    return {"model": alias.model.name, "alias": alias.name, "version": alias.version.number}


def describe_move(move: AliasMove) -> Data:
    return {
        "model": move.model.name,
        "alias": move.alias,
        "version": None if move.is_removal else move.to_number,
        "previous_version": move.from_number,
        "rollback": move.is_rollback,
        "status": move.status,
        "error": move.error or None,
        "requested_by": move.requested_by,
        "created_at": _time(move.created_at),
        "finished_at": _time(move.finished_at),
    }


def describe_key(key: ApiKey) -> Data:
    return {
        "name": key.name,
        "status": key.status,
        "prefix": key.prefix,
        "scope": key.scope,
        "models": key.model_names,
        "signing": key.signing,
        "may_trust_code": key.may_trust_code,
        "rate": key.rate,
        "expires_at": _time(key.expires_at),
        "last_used_at": _time(key.last_used_at),
        "revoked_at": _time(key.revoked_at),
        "created_at": _time(key.created_at),
    }


def _time(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z") if moment else None
