"""Writes a version's proof to the registry, and keeps it up to date."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from django.db import DatabaseError
from django.utils import timezone

from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from registry.models import ModelVersion, Proof
from registry.models.fields import storable
from registry.models.proof import PROOF_FORMAT
from workers.execution.instance import Instance
from workers.lifecycle.examples import examples_digest
from workers.lifecycle.proof.answers import Answers
from workers.lifecycle.proof.packages import Installed, needed_by
from workers.logs import version_log

_REPEAT_AFTER = timedelta(days=1)


def find_proof(version: Version) -> Proof | None:
    """Return the proof of a ready version, or None if it is pending or has none yet."""
    proof = Proof.of_ready().filter(version__uid=version.uid).first()
    if proof and proof.format > PROOF_FORMAT:
        raise BatchlineError("a later release recorded its answers; upgrade this worker")
    return proof


def save_proof(
    instance: Instance, answers: Answers, installed: Installed, device: str, replace: bool = False
) -> bool:
    """Store the answers that an instance gave, with the packages that it has imported.

    Return False if another worker was first, unless `replace` is set or the version is pending.
    """
    version = instance.version
    packages = installed.providing(instance.modules())
    fields = {
        "python": installed.python,
        "packages": packages if instance.pid else needed_by(version.config, packages),
        "device": device,
        "answers": answers.encode(),
        "items": len(answers.items),
        "examples_digest": examples_digest(version.config.examples),
        "random_outputs": sorted(answers.noise),
        "last_check": "",
        "recorded_at": timezone.now(),
    }
    row = ModelVersion.objects.filter(uid=version.uid).only("status").first()
    if row is None:
        raise BatchlineError("it has been deleted")
    # A pending version must not become ready without its proof, so its errors are raised.
    pending = row.status != ModelVersion.Status.READY
    with nullcontext() if pending else best_effort(version):
        if not (replace or pending):
            return Proof.objects.get_or_create(version=row, defaults=fields)[1]
        Proof.objects.update_or_create(version=row, defaults=fields)
    return True


@contextmanager
def best_effort(version: Version) -> Iterator[None]:
    """Let a version serve though the database takes no writes, as when its disk is full."""
    try:
        yield
    except DatabaseError as error:
        log = version_log(version.uid, str(version))
        log.write(f"Could not store its proof, which its next load will: {error}")


def update_proof(proof: Proof, **fields: Any) -> None:
    """Change some fields of a proof, unless its version has been deleted."""
    Proof.objects.filter(pk=proof.pk).update(**fields)
    vars(proof).update(fields)


def note_check(proof: Proof, text: str) -> None:
    """Store what a check found, for the version's page."""
    if (text := storable(text)[:2000]) != proof.last_check:
        update_proof(proof, last_check=text)


def is_outdated(proof: Proof, version: Version) -> bool:
    """Return whether the version's examples were edited after its answers were recorded."""
    return proof.examples_digest != examples_digest(version.config.examples)


def is_due_to_repeat(proof: Proof, version: Version) -> bool:
    """Return whether to look for outputs that change with time, which only code can have."""
    due = proof.repeated_at is None or timezone.now() - proof.repeated_at > _REPEAT_AFTER
    return version.trusted and due
