from registry.models.alias import Alias, AliasMove
from registry.models.key import ApiKey
from registry.models.model import RegisteredModel, VersionCounter
from registry.models.version import Artifact, ModelVersion

__all__ = [
    "Alias",
    "AliasMove",
    "ApiKey",
    "Artifact",
    "ModelVersion",
    "RegisteredModel",
    "VersionCounter",
]
