"""Serves /api/v1/artifacts."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.base import InstallationViewSet
from registry.api.serializers import StrictSerializer
from registry.artifacts import collection


class CollectionSerializer(StrictSerializer):
    """A request to delete unused artifacts, or with `dry_run` only to list them."""

    dry_run = serializers.BooleanField(default=False)
    older_than_hours = serializers.IntegerField(default=collection.DEFAULT_HOURS)


@extend_schema(tags=["Artifacts"])
class ArtifactViewSet(InstallationViewSet):
    """Cleans up the artifact store."""

    @extend_schema(request=CollectionSerializer, responses=collection.Collected)
    @action(detail=False, methods=["post"])
    def collect(self, request: Request) -> Response:
        """Delete the stored files that no version has."""
        return Response(collection.collect(**self.validated_body(CollectionSerializer)))
