"""Serves /api/v1/models."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from registry.api.base import ManagementViewSet
from registry.api.fields import RepeatedField, TagChanges, TextField, TypedField
from registry.api.serializers import StrictSerializer
from registry.queries import listing
from registry.queries.describe import (
    ModelData,
    NameChangeData,
    TeamChangeData,
    describe_model,
    describe_name_change,
    describe_team_change,
)
from registry.versions import edits, publish
from registry.versions.resolve import find_model


class NewModelSerializer(StrictSerializer):
    """A request to make a model."""

    name = TextField()
    description = TextField(default="")
    team = TextField(default="", help_text="By default, the key's")


class ModelChangesSerializer(StrictSerializer):
    """A request to change a model. What it leaves out stays as it is."""

    description = TextField(allow_null=True, default=None)
    tags = TypedField(TagChanges, default=dict)
    add_other_names = TypedField(list[str], default=list)
    remove_other_names = TypedField(list[str], default=list)
    team = TextField(allow_null=True, default=None, help_text="Empty for none")
    shared_with = TypedField(list[str] | None, default=None)


class TagQuerySerializer(serializers.Serializer[Any]):
    """A query that keeps only what has all the given tags."""

    tag = RepeatedField(required=False)


@extend_schema(tags=["Models"])
class RegisteredModelViewSet(ManagementViewSet):
    """Lists, makes, changes and deletes models."""

    lookup_field = "model"

    @extend_schema(parameters=[TagQuerySerializer], responses=ModelData)
    def list(self, request: Request) -> Response:
        """List the models, by name."""
        models = listing.models(self.validated_query(TagQuerySerializer)["tag"])
        return self.page(self.caller.reach.filter(models, "name"), describe_model)

    @extend_schema(request=NewModelSerializer, responses={201: ModelData})
    def create(self, request: Request) -> Response:
        """Make a model that has no version yet."""
        body = self.validated_body(NewModelSerializer)
        self.caller.check_model(body["name"])
        model = publish.create_model(**body, reach=self.caller.reach)
        return Response(describe_model(model), 201)

    @extend_schema(responses=ModelData)
    def retrieve(self, request: Request, model: str) -> Response:
        """Read a model."""
        return Response(describe_model(find_model(model)))

    @extend_schema(request=ModelChangesSerializer, responses=ModelData)
    def partial_update(self, request: Request, model: str) -> Response:
        """Change a model's description, tags, other names, team or sharing."""
        row, body = find_model(model), self.validated_body(ModelChangesSerializer)
        # All models share the names, so whoever sets one decides where others' callers go.
        if self.caller.models and (body["add_other_names"] or body["remove_other_names"]):
            raise Forbidden("only a key that is not limited to some models can change other names")
        edits.edit_model(row, edited_by=self.who, reach=self.caller.reach, **body)
        return Response(describe_model(row))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str) -> Response:
        """Delete a model with its versions, files and aliases. Its history is archived."""
        edits.delete_model(find_model(model), self.who)
        return Response(status=204)


@extend_schema(tags=["Models"])
class NameChangeViewSet(ManagementViewSet):
    """Lists the history of a model's other names."""

    @extend_schema(responses=NameChangeData)
    def list(self, request: Request, model: str) -> Response:
        """List who gave a model its other names and who removed them, newest first."""
        return self.page(listing.name_changes(model), describe_name_change)


@extend_schema(tags=["Models"])
class TeamChangeViewSet(ManagementViewSet):
    """Lists the history of a model's team and sharing."""

    @extend_schema(responses=TeamChangeData)
    def list(self, request: Request, model: str) -> Response:
        """List who moved a model to another team, shared it or ended that, newest first."""
        return self.page(listing.team_changes(model), describe_team_change)
