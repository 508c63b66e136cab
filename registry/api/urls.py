"""Lists the management API's routes, below /api/v1/."""

from django.urls import re_path

from registry.api.aliases import AliasViewSet, MoveViewSet
from registry.api.artifacts import ArtifactViewSet
from registry.api.base import NoSuchRouteView, Router
from registry.api.challengers import CanaryViewSet, ComparisonViewSet, ShadowViewSet
from registry.api.deliveries import DeliveryViewSet
from registry.api.files import FileViewSet
from registry.api.imports import ImportRecordViewSet
from registry.api.keys import KeyViewSet
from registry.api.logs import LogViewSet
from registry.api.models import NameChangeViewSet, RegisteredModelViewSet, TeamChangeViewSet
from registry.api.optimizations import OptimizationViewSet
from registry.api.requirements import RequirementViewSet
from registry.api.teams import TeamViewSet
from registry.api.versions import VersionViewSet
from registry.api.webhooks import WebhookViewSet

_MODEL = "models/(?P<model>[^/]+)"
_VERSION = f"{_MODEL}/versions/(?P<version>[^/]+)"
_ALIAS = f"{_MODEL}/aliases/(?P<alias>[^/]+)"

router = Router()
router.register("models", RegisteredModelViewSet, "model")
router.register(f"{_MODEL}/versions", VersionViewSet, "version")
router.register(f"{_MODEL}/optimizations", OptimizationViewSet, "optimization")
router.register(f"{_MODEL}/aliases", AliasViewSet, "alias")
router.register(f"{_MODEL}/requirements", RequirementViewSet, "requirement")
router.register(f"{_MODEL}/moves", MoveViewSet, "move")
router.register(f"{_MODEL}/comparisons/(?P<champion>[^/]+)", ComparisonViewSet, "comparison")
router.register(f"{_MODEL}/import-records", ImportRecordViewSet, "import-record")
router.register(f"{_MODEL}/name-changes", NameChangeViewSet, "name-change")
router.register(f"{_MODEL}/team-changes", TeamChangeViewSet, "team-change")
router.register("artifacts", ArtifactViewSet, "artifact")
router.register("webhooks", WebhookViewSet, "webhook")
router.register("deliveries", DeliveryViewSet, "delivery")
router.register("teams", TeamViewSet, "team")
router.register("keys", KeyViewSet, "key")

# An alias has one canary and one shadow at most, so their paths end in no id.
_SINGLE = {"get": "retrieve", "put": "update", "delete": "destroy"}

urlpatterns = [
    *router.urls,
    re_path(f"^{_VERSION}/logs/?$", LogViewSet.as_view({"get": "retrieve"})),
    re_path(f"^{_VERSION}/file/?$", FileViewSet.as_view({"get": "retrieve"})),
    re_path(f"^{_ALIAS}/canary/?$", CanaryViewSet.as_view({**_SINGLE})),
    re_path(f"^{_ALIAS}/shadow/?$", ShadowViewSet.as_view({**_SINGLE})),
    re_path("", NoSuchRouteView.as_view()),
]
