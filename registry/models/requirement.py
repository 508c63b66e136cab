"""Defines what aliases require of the versions that they move to."""

import msgspec
from django.db import models

from batchline.core.releases.requirements import REQUIREMENT_FORMAT, RequirementTerms
from registry.models.alias import Alias
from registry.models.evaluation import Dataset
from registry.models.fields import validate_name
from registry.models.model import RegisteredModel


class Requirement(models.Model):
    """A bound on a metric, which each move and each canary of an alias must meet first.

    It names its alias, so it holds before the alias is made and after it is removed.
    """

    announces_changes = False

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="requirements")
    alias = models.CharField(max_length=63, validators=[validate_name])
    dataset = models.ForeignKey(Dataset, models.RESTRICT, related_name="requirements")
    terms_json = models.TextField()
    format = models.PositiveSmallIntegerField(default=REQUIREMENT_FORMAT)
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ()
        ordering = ["alias", "pk"]

    def __str__(self) -> str:
        return f"requirement {self.pk} of {self.model.name}@{self.alias}"

    @property
    def protected_alias(self) -> Alias | None:
        """Return its alias if that exists and is protected."""
        return self.model.aliases.filter(name=self.alias, protected=True).first()

    @property
    def terms(self) -> RequirementTerms:
        return msgspec.json.decode(self.terms_json, type=RequirementTerms)
