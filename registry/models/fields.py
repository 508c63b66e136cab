"""Provides the fields, defaults and validators that several tables share."""

import uuid
from datetime import timedelta
from typing import Any, Self

from django.core.validators import RegexValidator
from django.db import models
from django.utils import timezone

from batchline.core.errors import encodable
from batchline.core.names import NAME_PATTERN, NAME_RULE

validate_name = RegexValidator(rf"\A{NAME_PATTERN}\Z", f"Use {NAME_RULE}.")


def new_uid() -> str:
    return uuid.uuid4().hex


def storable(text: str) -> str:
    """Return `text` with what a database refuses replaced: NUL, and halves of surrogate pairs."""
    return encodable(text.replace("\0", "\ufffd"))


class Leased(models.Model):
    """A row that one process at a time works on. If that process dies, another takes over."""

    LEASE = timedelta(seconds=8)

    lease_owner = models.CharField(max_length=64, blank=True, editable=False)
    leased_until = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def take_lease(self, owner: str) -> bool:
        """Take or renew the lease. Returns False if another process holds it."""
        now = timezone.now()
        free = models.Q(leased_until__lte=now) | models.Q(lease_owner=owner)
        return bool(
            self._row().filter(free).update(lease_owner=owner, leased_until=now + self.LEASE)
        )

    def drop_lease(self, owner: str) -> None:
        self._row().filter(lease_owner=owner).update(lease_owner="", leased_until=timezone.now())

    def _row(self) -> models.QuerySet[Self, Any]:
        return type(self)._default_manager.filter(pk=self.pk)
