"""Defines the canaries and shadows that are running."""

from django.db import models

from batchline.core.releases.policies import POLICY_FORMAT
from registry.models.alias import Alias
from registry.models.fields import new_uid
from registry.models.version import ModelVersion


class Challenger(models.Model):
    """An alias's canary or shadow, while it runs. Only a finished AliasMove starts one."""

    class Kind(models.TextChoices):
        """A canary answers a share of the calls. A shadow runs copies and answers none."""

        CANARY = "canary"
        SHADOW = "shadow"

    alias = models.ForeignKey(Alias, models.CASCADE, related_name="challengers")
    kind = models.CharField(max_length=8, choices=Kind)
    version = models.ForeignKey(ModelVersion, models.RESTRICT, related_name="challenges")
    # New with each change of the version or the policy.
    uid = models.CharField(max_length=32, unique=True, default=new_uid)
    # The canary's or the shadow's policy.
    terms = models.JSONField()
    format = models.PositiveSmallIntegerField(default=POLICY_FORMAT)
    changed_by = models.CharField(max_length=200, blank=True)
    changed_at = models.DateTimeField(auto_now=True)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["alias", "kind"], name="one_challenger")]

    def __str__(self) -> str:
        return f"the {self.kind} of {self.alias}"
