"""Defines where a version's training sample is kept."""

import zlib

import msgspec
from django.db import models

from batchline.core.errors import BatchlineError
from batchline.core.samples.sample import SAMPLE_FORMAT, TrainingSample
from registry.models.version import ModelVersion


class StoredSample(models.Model):
    """A version's training sample. Only those who may change the version may read any of it.

    It has a table of its own, so that nothing that shows, caches or copies a version comes upon it.
    """

    # No cache holds it.
    announces_changes = False

    version = models.OneToOneField(ModelVersion, models.CASCADE, primary_key=True, related_name="+")
    format = models.PositiveSmallIntegerField(default=SAMPLE_FORMAT)
    # Compressed JSON. It is empty once the version has failed.
    data = models.BinaryField()
    rows = models.PositiveSmallIntegerField(default=0)
    # How many of the rows have an answer from the model's own library.
    answers = models.PositiveSmallIntegerField(default=0)
    # Why the version failed. That may quote a row, so the version's own error does not say it.
    failure = models.TextField(blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the training sample of {self.version}"

    @property
    def sample(self) -> TrainingSample | None:
        if self.format > SAMPLE_FORMAT:
            raise BatchlineError("a later release stored its training sample; upgrade this one")
        if not self.data:
            return None
        return msgspec.json.decode(zlib.decompress(self.data), type=TrainingSample)

    @sample.setter
    def sample(self, sample: TrainingSample | None) -> None:
        rows = sample.rows if sample else ()
        self.data = zlib.compress(msgspec.json.encode(sample)) if sample else b""
        self.rows, self.answers = len(rows), sum(bool(row.answer) for row in rows)
