"""Defines the daily totals of use, and the record of which counts they hold."""

from django.db import models


class DailyUse(models.Model):
    """The items that workers ran for one key on one model in a day, and the time that they took."""

    day = models.DateField()
    # Not rows: use outlives a team and a model. `team` is a team's id, or 0 for none.
    team = models.PositiveBigIntegerField()
    model = models.CharField(max_length=63)
    # A key's prefix. It is empty for what no key asked for.
    key = models.CharField(max_length=12, blank=True)
    items = models.PositiveBigIntegerField(default=0)
    microseconds = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["day", "team", "model", "key"], name="daily_use")
        ]

    def __str__(self) -> str:
        return f"the use of {self.model} on {self.day}"


class UsageReceipt(models.Model):
    """Says that a batch of counts from Redis is in the totals, so that it is never added twice."""

    batch = models.CharField(max_length=32, primary_key=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.batch
