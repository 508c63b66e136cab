"""Defines the record of a version's answers, with which workers compare their own."""

from django.db import models

from registry.models.version import ModelVersion

PROOF_FORMAT = 1


class Proof(models.Model):
    """A version's answers to a few items, with the Python, packages and device that gave them."""

    # No cache holds it.
    announces_changes = False

    version = models.OneToOneField(ModelVersion, models.CASCADE, primary_key=True)
    format = models.PositiveSmallIntegerField(default=PROOF_FORMAT)
    # The minor release, such as "3.11".
    python = models.CharField(max_length=16)
    # The release of each package that the model uses, by its normalized name.
    packages = models.JSONField()
    # "cpu", or the name of a model of GPU.
    device = models.CharField(max_length=200)
    # The items and their outputs, which only a worker decodes.
    answers = models.BinaryField()
    items = models.PositiveSmallIntegerField()
    # Of the examples that the version had when the answers were recorded.
    examples_digest = models.CharField(max_length=16)
    # The outputs that differed between two calls.
    random_outputs = models.JSONField(default=list)
    # The outputs that differed at a later load, though the packages and the device did not.
    changing_outputs = models.JSONField(default=list)
    # What a worker with other packages or another device last found, as a sentence.
    last_check = models.TextField(blank=True)
    recorded_at = models.DateTimeField()
    # When a load last looked for changing outputs.
    repeated_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the recorded answers of {self.version}"

    @classmethod
    def of_ready(cls) -> models.QuerySet["Proof"]:
        """Return the proofs of ready versions. Their answers are read only when they are used."""
        return cls.objects.filter(version__status=ModelVersion.Status.READY).defer("answers")
