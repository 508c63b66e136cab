"""Stores and reads versions' training samples. Its callers check that the reader may manage."""

import re

from django.db import transaction

from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig, NotFound
from batchline.core.samples.sample import TrainingSample
from registry.models import ModelVersion, StoredSample

# The start of an error that names a row and an output, and quotes nothing.
_PLACE = re.compile(r"example, row \d+(, output '[\w. -]{1,80}')?: ")
_WITHHELD = "the reason may quote training rows, so only those who may change the version see it"


def find_sample(uid: str) -> TrainingSample | None:
    """Return the sample of the version with this uid, if it has one."""
    stored = StoredSample.objects.filter(version__uid=uid).first()
    return stored.sample if stored else None


def sample_of(version: ModelVersion) -> TrainingSample:
    if (sample := find_sample(version.uid)) is None:
        raise NotFound(f"{version} has no training sample")
    return sample


def has_rows(uid: str) -> bool:
    return StoredSample.objects.filter(version__uid=uid, rows__gt=0).exists()


def add_sample(version: ModelVersion, sample: TrainingSample) -> None:
    if version.config.runtime == "pipeline":
        raise InvalidConfig("a pipeline takes none; its steps give its signature", "example")
    stored = StoredSample(version=version)
    stored.sample = sample
    stored.save()


@transaction.atomic
def replace_sample(uid: str, sample: TrainingSample) -> None:
    """Store what an inspection has kept of a pending version's sample."""
    pending = {"version__uid": uid, "version__status": ModelVersion.Status.PENDING}
    if stored := StoredSample.objects.select_for_update().filter(**pending).first():
        stored.sample = sample
        stored.save()


def inherited_sample(parent: ModelVersion, config: VersionConfig) -> TrainingSample | None:
    """Return the sample of a version that is made from `parent` with another config.

    The answers go with it, unless the edit is one that is meant to change them.
    """
    sample, before = find_sample(parent.uid), parent.config
    keys = ("runtime", "runtime_options", "translator")
    same = all(getattr(config, key) == getattr(before, key) for key in keys)
    return sample.without_answers() if sample and not same else sample


def withhold_failure(version: ModelVersion, error: str) -> str:
    """Delete a failed version's sample, and return as much of its error as anyone may read."""
    stored = StoredSample.objects.filter(version=version).first()
    if stored is None:
        return error
    if not stored.rows:
        stored.delete()
        return error
    stored.sample, stored.failure = None, error
    stored.save()
    return (place[0] if (place := _PLACE.match(error)) else "") + _WITHHELD


def whole_error(version: ModelVersion) -> str:
    """Return why a version failed, with what `withhold_failure` kept back."""
    if not version.error:
        return ""
    failures = StoredSample.objects.filter(version=version).values_list("failure", flat=True)
    return failures.first() or version.error
