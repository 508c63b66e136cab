"""Defines the registry's database tables, as Django models."""

from registry.models.alias import Alias, AliasMove, Warming
from registry.models.archive import ArchivedMove
from registry.models.challenger import Challenger
from registry.models.change import UnannouncedChange
from registry.models.delivery import Delivery, DeliveryAttempt
from registry.models.evaluation import Dataset, Evaluation
from registry.models.form_post import FormPost
from registry.models.identity import Identity
from registry.models.imports import ImportRecord
from registry.models.installation import Installation
from registry.models.key import ApiKey, OldSecret
from registry.models.login import LoginAttempt
from registry.models.model import RegisteredModel, VersionCounter
from registry.models.optimization import Optimization
from registry.models.other_name import NameChange, OtherName
from registry.models.proof import Proof
from registry.models.requirement import Requirement
from registry.models.sample import StoredSample
from registry.models.team import RetiredName, Team, TeamChange
from registry.models.version import Artifact, ModelVersion
from registry.models.webhook import OldWebhookSecret, Webhook

__all__ = [
    "Alias",
    "AliasMove",
    "ApiKey",
    "ArchivedMove",
    "Artifact",
    "Challenger",
    "Dataset",
    "Delivery",
    "DeliveryAttempt",
    "Evaluation",
    "FormPost",
    "Identity",
    "ImportRecord",
    "Installation",
    "LoginAttempt",
    "ModelVersion",
    "NameChange",
    "OldSecret",
    "OldWebhookSecret",
    "Optimization",
    "OtherName",
    "Proof",
    "RegisteredModel",
    "Requirement",
    "RetiredName",
    "StoredSample",
    "Team",
    "TeamChange",
    "UnannouncedChange",
    "VersionCounter",
    "Warming",
    "Webhook",
]
