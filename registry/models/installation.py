"""Defines the row that identifies an installation."""

from django.db import models

from registry.models.fields import new_uid


class Installation(models.Model):
    """The one row that tells this database's installation from others."""

    uid = models.CharField(max_length=32, default=new_uid, editable=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.uid

    @classmethod
    def lock(cls) -> None:
        """Make others that lock it wait until this transaction ends."""
        cls.objects.select_for_update().get_or_create(pk=1)

    @classmethod
    def own_uid(cls) -> str:
        return cls.objects.get_or_create(pk=1)[0].uid
