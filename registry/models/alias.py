"""Defines aliases, the moves that change them, and each worker's part in a move's gate."""

from typing import Any, NoReturn

from django.db import models

from batchline.core.errors import Conflict
from batchline.core.releases.requirements import RequirementTerms
from registry.models.fields import Leased, validate_name
from registry.models.model import RegisteredModel
from registry.models.version import ModelVersion


class Alias(models.Model):
    """A movable name for a version. Only a finished AliasMove changes it."""

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="aliases")
    name = models.CharField(max_length=63, validators=[validate_name])
    version = models.ForeignKey(ModelVersion, models.RESTRICT, related_name="aliases")
    # A second person must approve what changes the answers that its callers get.
    protected = models.BooleanField(default=False)
    # Each pipeline that it serves has its steps pinned. Only a protected alias has this.
    pins_steps = models.BooleanField(default=False, db_default=False)

    class Meta:
        verbose_name_plural = "aliases"
        default_permissions = ("view", "change", "delete")
        constraints = [models.UniqueConstraint(fields=["model", "name"], name="alias_name")]

    def __str__(self) -> str:
        return f"{self.model.name}@{self.name}"

    @classmethod
    def brief(cls) -> models.QuerySet["Alias"]:
        """Return aliases for a list, by name, with their model and version in one query."""
        aliases = cls.objects.select_related("model", "version").order_by("model__name", "name")
        return aliases.defer("version__config_json", "version__findings_json")


class AliasMove(Leased):
    """One attempt to change an alias. It is pending during its gate.

    Before that it may await approval, and then be evaluated against the alias's requirements.
    Once it has ended it is history, and nothing changes it.
    """

    class Status(models.TextChoices):
        """Where a move stands. The first three are open."""

        AWAITING = "awaiting"
        EVALUATING = "evaluating"
        PENDING = "pending"
        DONE = "done"
        FAILED = "failed"
        REJECTED = "rejected"
        WITHDRAWN = "withdrawn"

    class Kind(models.TextChoices):
        """What a move changes.

        Only MOVE changes the alias's version. The other kinds have the alias's current version in
        both `from_number` and `to_number`. A requirement's alias may not exist, and `to_number` is
        then 0.
        """

        MOVE = "move"
        PROTECT = "protect", "Protected"
        UNPROTECT = "unprotect", "Unprotected"
        PIN = "pin", "Steps pinned"
        CANARY = "canary"
        CANARY_END = "canary_end", "Canary ended"
        CANARY_ROLLBACK = "canary_rollback", "Canary rolled back"
        SHADOW = "shadow"
        SHADOW_END = "shadow_end", "Shadow ended"
        REQUIRE = "require", "Requirement added"
        UNREQUIRE = "unrequire", "Requirement removed"

    # An alias has at most one move in these.
    UNDER_WAY = (Status.EVALUATING, Status.PENDING)
    OPEN = (Status.AWAITING, *UNDER_WAY)

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="moves")
    alias = models.CharField(max_length=63, validators=[validate_name])
    # Numbers, so that the history outlives deleted versions.
    from_number = models.PositiveIntegerField(null=True)
    to_number = models.PositiveIntegerField()
    is_rollback = models.BooleanField(default=False)
    # The alias was taken away from `to_number`. No gate runs for that.
    is_removal = models.BooleanField(default=False)
    kind = models.CharField(max_length=16, choices=Kind, default=Kind.MOVE)
    # A challenger's version, and its options; or a requirement's `id`, `terms` and `digest`.
    challenger = models.PositiveIntegerField(null=True)
    details = models.JSONField(default=dict)
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    reason = models.TextField(blank=True)
    # What breaks callers, a sentence each. Whoever asked has accepted these.
    breaking = models.JSONField(default=list)
    attempts = models.PositiveSmallIntegerField(default=0)
    error = models.TextField(blank=True)
    pool = models.CharField(max_length=63)
    requested_by = models.CharField(max_length=200, blank=True)
    # The person behind `requested_by`, as it was then.
    requester = models.CharField(max_length=200, blank=True)
    # Who approved, rejected or withdrew it.
    decided_by = models.CharField(max_length=200, blank=True)
    decided_at = models.DateTimeField(null=True)
    comment = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ("view",)
        permissions = [("approve_aliasmove", "Can approve changes of protected aliases")]
        indexes = [models.Index(fields=["status", "pool"])]
        constraints = [
            models.UniqueConstraint(
                fields=["model", "alias"],
                condition=models.Q(status__in=["evaluating", "pending"]),
                name="one_move",
            )
        ]

    def __str__(self) -> str:
        return f"{self.model.name}@{self.alias} to version {self.to_number}"

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self._state.adding:
            raise Conflict("the history cannot be edited")
        super().save(*args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Conflict("the history cannot be deleted")

    @property
    def candidate(self) -> int:
        """Return the number of the version that the move's gate tries."""
        return self.challenger or self.to_number

    @property
    def changes_answers(self) -> bool:
        """Whether the alias's callers would get the candidate's answers."""
        return self.kind in (self.Kind.MOVE, self.Kind.CANARY)

    @property
    def refusal(self) -> str:
        """Say what became of the alias if the move did not go through."""
        if self.kind == self.Kind.MOVE:
            return f"was not moved to version {self.to_number}"
        if self.challenger:
            return f"did not get version {self.challenger} as its {self.kind}"
        return "keeps its requirement" if self.kind == self.Kind.UNREQUIRE else "stays protected"

    @property
    def cause(self) -> str:
        """Say why the move did not go through, or return "" if it did or still may."""
        if self.status == self.Status.REJECTED:
            return f"{self.decided_by} rejected it"
        if self.status == self.Status.WITHDRAWN:
            return f"{self.requested_by} withdrew it"
        return self.error

    @property
    def verdict(self) -> str:
        """Say who approved or rejected the move, or return "" if nobody did."""
        if not self.decided_by or self.status == self.Status.WITHDRAWN:
            return ""
        verb = "rejected" if self.status == self.Status.REJECTED else "approved"
        return f"{verb} by {self.decided_by}"

    @property
    def summary(self) -> str:
        """Describe the change in a few words, for the history."""
        if self.kind in (self.Kind.REQUIRE, self.Kind.UNREQUIRE):
            terms = RequirementTerms(**self.details["terms"]).in_words()
            return f"{self.get_kind_display().lower()}: {terms}"
        if self.kind != self.Kind.MOVE:
            challenger = f": version {self.challenger}" if self.challenger else ""
            share = f" at {self.details['percent']:g}%" if "percent" in self.details else ""
            return self.get_kind_display().lower() + challenger + share
        if self.is_removal:
            return f"removed from {self.to_number}"
        if self.from_number is None:
            return f"set to {self.to_number}"
        if self.from_number == self.to_number:
            return f"stays at {self.to_number}"
        return f"{self.from_number} → {self.to_number}{' (rollback)' if self.is_rollback else ''}"


class Warming(models.Model):
    """One worker's attempt to load the version that a move's gate tries."""

    class Status(models.TextChoices):
        """How far the worker got."""

        LOADING = "loading"
        WARM = "warm"
        NO_ROOM = "no_room", "No room"
        SKIPPED = "skipped"
        FAILED = "failed"

    announces_changes = False

    move = models.ForeignKey(AliasMove, models.CASCADE, related_name="warmings")
    worker = models.CharField(max_length=200)
    status = models.CharField(max_length=8, choices=Status)
    error = models.TextField(blank=True)

    class Meta:
        default_permissions = ()
        ordering = ["worker"]
        constraints = [models.UniqueConstraint(fields=["move", "worker"], name="one_warming")]

    def __str__(self) -> str:
        return f"{self.worker}: {self.status}"
