"""Serves /api/v1/models/{model}/versions."""

from collections.abc import Mapping
from typing import Any

import msgspec
from django.core.files.uploadedfile import UploadedFile
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import parse_options, to_data
from batchline.core.config.version_config import MAX_CONFIG_BYTES, parse_config, read_yaml
from batchline.core.errors import BadRequest
from batchline.core.metadata import Registration, VersionMetadata
from batchline.core.names import Ref, check_name
from batchline.core.samples.sample import parse_sample
from batchline.path_prefix import prefixed
from registry.api.base import NUMBER_REGEX, ManagementViewSet
from registry.api.bodies import FORM, is_form, read_form
from registry.api.fields import FormFlagField, TagChanges, TextField, TypedField, UploadsField
from registry.api.models import TagQuerySerializer
from registry.api.serializers import StrictFormSerializer, StrictSerializer
from registry.models import ModelVersion
from registry.queries import listing
from registry.queries.describe import (
    RegisteredData,
    VersionData,
    VersionSummary,
    describe_registered,
    describe_version,
    summarize_version,
)
from registry.versions import edits, uploads
from registry.versions.lineage import Lineage, lineage_of
from registry.versions.resolve import find_model, find_version
from registry.versions.samples import sample_of


class MetadataSerializer(StrictSerializer):
    """A version's description, tags, metrics and params. Null removes a tag or a metric."""

    description = TextField(allow_null=True, default=None)
    tags = TypedField(TagChanges | None, default=None)
    metrics = TypedField(dict[str, int | float | None] | None, default=None)
    params = TypedField(dict[str, Any] | None, default=None)


class NewVersionSerializer(MetadataSerializer):
    """A request to register a version without uploading files."""

    if_changed = serializers.BooleanField(default=False)
    idempotency_key = TextField(default="")
    digest = TextField(default="")
    team = TextField(default="", help_text="Of a new model. By default, the key's")
    number = serializers.IntegerField(allow_null=True, default=None)
    inferred = TypedField(list[str] | None, default=None)
    sample = TypedField(dict[str, Any] | None, default=None)
    source = TextField(default="")  # type: ignore[assignment]
    config = TypedField(Any, default=None)
    origin = TextField(default="")
    trust_code = serializers.BooleanField(default=False)


@extend_schema_field(str)
class _ConfigField(serializers.Field[Any, Any, Any, Any]):
    """Takes a config as text or as a file. Of a file, it reads enough to tell one too large."""

    def to_internal_value(self, data: Any) -> Any:
        return data.read(MAX_CONFIG_BYTES + 1) if isinstance(data, UploadedFile) else data


@extend_schema_field(str)
class _JsonTextField(serializers.Field[Any, Any, Any, Any]):
    """Takes JSON as the text of a form's field."""

    def to_internal_value(self, data: Any) -> Any:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadRequest(f"not valid JSON: {error}", self.field_name) from None


class VersionFormSerializer(StrictFormSerializer):
    """A form that uploads a version's files."""

    file_fields = ("file", "config", "example", "sample")

    file = UploadsField(required=False)
    path = serializers.ListField(
        child=TextField(),
        default=list,
        help_text="The path of each file in the version, since a file's name loses its folders",
    )
    config = _ConfigField(default="", help_text="YAML or JSON, as text or as a file")
    source = TextField(default="")  # type: ignore[assignment]
    origin = TextField(default="")
    trust_code = FormFlagField(default=False)
    description = TextField(default=None)
    tags = _JsonTextField(default=None, help_text="A JSON object of texts")
    metrics = _JsonTextField(default=None, help_text="A JSON object of numbers")
    params = _JsonTextField(default=None, help_text="A JSON object")
    if_changed = FormFlagField(default=False)
    idempotency_key = TextField(default="")
    digest = TextField(default="")
    team = TextField(default="", help_text="Of a new model. By default, the key's")
    number = serializers.IntegerField(default=None)
    inferred = _JsonTextField(default=None, help_text="A JSON list of the config's keys")
    example = serializers.FileField(default=None, help_text="A table of training data")
    keep_rows = FormFlagField(default=True)
    sheet = TextField(default="")
    encoding = TextField(default="")
    decimal = TextField(default="")
    date_order = TextField(default="")
    sample = _ConfigField(default="", help_text="In place of `example`: its sample, as JSON")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """Give each file a path, which is its own name unless the form has paths."""
        files = attrs["file"]
        paths = attrs["path"] or [file.name or "" for file in files]
        if len(paths) != len(files):
            message = f"expected one for each file, {len(files)}; got {len(paths)}"
            raise serializers.ValidationError({"path": message})
        if attrs["example"] and attrs["sample"]:
            raise serializers.ValidationError({"example": "send an example or a sample, not both"})
        return attrs | {"path": paths}


class VersionChangesSerializer(MetadataSerializer):
    """A request to change a version. What it leaves out stays as it is."""

    config = TypedField(dict[str, Any], default=dict)
    trust_code = serializers.BooleanField(default=False)
    new_version = serializers.BooleanField(default=False)
    remove_params = TypedField(list[str] | None, default=None)
    parent = TextField(allow_null=True, default=None)  # type: ignore[assignment]


@extend_schema(tags=["Versions"])
class VersionViewSet(ManagementViewSet):
    """Lists, registers, changes and deletes a model's versions."""

    lookup_field = "number"
    lookup_value_regex = NUMBER_REGEX

    @extend_schema(parameters=[TagQuerySerializer], responses=VersionSummary)
    def list(self, request: Request, model: str) -> Response:
        """List a model's versions, newest first."""
        versions = listing.versions(model, self.validated_query(TagQuerySerializer)["tag"])
        return self.page(versions, summarize_version)

    @extend_schema(
        request={"application/json": NewVersionSerializer, FORM: VersionFormSerializer},
        responses={200: RegisteredData, 202: RegisteredData},
    )
    def create(self, request: Request, model: str) -> Response:
        """Register the next version. It is pending until a worker has tried it.

        With `if_changed`, the reply may be 200, with the version that has these files and config.
        """
        check_name(model, "model")
        if is_form(request):
            form = read_form(request, uploads.check_upload_size)
            body = self.validated(VersionFormSerializer, form)
            files = list(zip(body["path"], body["file"], strict=True))
            config = read_yaml(body["config"], "config")
            body["sample"] = read_yaml(body["sample"], "sample") if body["sample"] else None
        else:
            body = self.validated_body(NewVersionSerializer)
            files, config = [], body["config"]
        if body.get("example"):
            body["sample"] = uploads.sample_upload(body["example"], body["keep_rows"], body)
        elif body["sample"] is not None:
            body["sample"] = parse_sample(body["sample"])
        version = uploads.register_upload(
            model,
            files,
            body["source"],
            parse_config(config),
            trust_code=uploads.grant_trust(body["trust_code"], self.caller.may_trust_code),
            created_by=self.who,
            origin=body["origin"],
            reach=self.caller.reach,
            registration=parse_options(_given(body, Registration), Registration),
        )
        return _located(describe_registered(version), 200 if version.unchanged else 202)

    @extend_schema(responses=VersionData)
    def retrieve(self, request: Request, model: str, number: str) -> Response:
        """Read a version."""
        return Response(describe_version(_find(model, number)))

    @extend_schema(request=VersionChangesSerializer, responses={200: VersionData, 202: VersionData})
    def partial_update(self, request: Request, model: str, number: str) -> Response:
        """Change a version, or make a new one on its files."""
        version, body = _find(model, number), self.validated_body(VersionChangesSerializer)
        metadata = _given(body, VersionMetadata)
        edited = edits.edit_version(
            version,
            body["config"],
            trust_code=uploads.grant_trust(body["trust_code"], self.caller.may_trust_code),
            edited_by=self.who,
            reach=self.caller.reach,
            as_new=body["new_version"],
            metadata=VersionMetadata(**metadata) if metadata else None,
            parent=body["parent"],
        )
        return _located(describe_version(edited), 200 if edited == version else 202)

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str, number: str) -> Response:
        """Delete a version that nothing uses."""
        edits.delete_version(_find(model, number))
        return Response(status=204)

    @extend_schema(responses=dict)
    @action(detail=True)
    def sample(self, request: Request, model: str, number: str) -> Response:
        """Read what a version keeps of its example: columns, some rows, and statistics."""
        return Response(to_data(sample_of(_find(model, number))))

    @extend_schema(responses=Lineage)
    @action(detail=True)
    def lineage(self, request: Request, model: str, number: str) -> Response:
        """Read where a version came from, and what was made from it."""
        return Response(lineage_of(_find(model, number), self.caller.may_use))


def _find(model: str, number: str) -> ModelVersion:
    return find_version(Ref(find_model(model).name, int(number)))


def _given(body: Mapping[str, Any], kind: type[VersionMetadata]) -> dict[str, Any]:
    """Return the fields of `kind` to which the body gives a value."""
    return {name: body[name] for name in kind.__struct_fields__ if body.get(name) is not None}


def _located(version: VersionData, status: int) -> Response:
    location = prefixed(f"/api/v1/models/{version['model']}/versions/{version['version']}")
    return Response(version, status, headers={"Location": location})
