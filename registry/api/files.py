"""Serves /api/v1/models/{model}/versions/{version}/file."""

from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request

from batchline.core.names import parse_ref
from registry.api.base import ManagementViewSet
from registry.api.fields import TextField
from registry.artifacts.downloads import file_response
from registry.versions.resolve import find_model, find_version


class FileQuerySerializer(serializers.Serializer[Any]):
    """A query that names one of a version's files."""

    path = TextField(help_text="As the version's `artifact.files` lists it")


@extend_schema(tags=["Versions"])
class FileViewSet(ManagementViewSet):
    """Reads a version's files."""

    @extend_schema(parameters=[FileQuerySerializer], responses={(200, "*/*"): OpenApiTypes.BINARY})
    def retrieve(self, request: Request, model: str, version: str) -> HttpResponseBase:
        """Download one of a version's files. `version` is a number or an alias."""
        row = find_version(parse_ref(f"{find_model(model).name}@{version}"))
        path = self.validated_query(FileQuerySerializer)["path"]
        return file_response(request._request, row, path)
