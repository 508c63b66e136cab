"""Defines the table that ties accounts to people at an OpenID Connect provider."""

from django.contrib.auth.models import User
from django.db import models

# OpenID Connect's own limit.
MAX_SUBJECT_LENGTH = 255


class Identity(models.Model):
    """The person at a provider who logs in to one account by single sign-on."""

    announces_changes = False

    user = models.OneToOneField(User, models.CASCADE, related_name="identity")
    issuer = models.CharField(max_length=500)
    # The provider's claim `sub`.
    subject = models.CharField(max_length=MAX_SUBJECT_LENGTH)

    class Meta:
        verbose_name_plural = "identities"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="identity")]

    def __str__(self) -> str:
        return f"{self.subject} at {self.issuer}"
