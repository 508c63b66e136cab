"""Serves /api/v1/models/{model}/aliases, and their history under /moves."""

from typing import Any, TypedDict, get_args

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from batchline.path_prefix import prefixed
from registry.api.base import NUMBER_REGEX, ManagementViewSet
from registry.api.fields import MAX_NUMBER, Moment, QueryFlagField, TextField, TypedField
from registry.api.serializers import StrictSerializer
from registry.models import AliasMove
from registry.queries import listing
from registry.queries.describe import (
    AliasData,
    MoveData,
    MoveDetail,
    describe_alias,
    describe_move,
    detail_move,
)
from registry.releases import aliases, approvals, consequences, history
from registry.versions.resolve import find_model

LIVE_OR_AWAITING = {200: MoveData, 202: MoveData}


class ReasonSerializer(StrictSerializer):
    """A request that gives only a reason, which the history keeps."""

    reason = TextField(max_length=history.MAX_REASON, default="")


class RollbackSerializer(ReasonSerializer):
    """A request to undo an alias's latest move."""

    expected_version = serializers.IntegerField(
        min_value=0, max_value=MAX_NUMBER, allow_null=True, default=None
    )


class NewMoveSerializer(RollbackSerializer):
    """A request to point an alias at a version."""

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    allow_breaking = serializers.BooleanField(default=False)


class DecisionSerializer(StrictSerializer):
    """A request to approve, reject or withdraw a move."""

    comment = TextField(max_length=history.MAX_REASON, default="")


class ReasonQuerySerializer(serializers.Serializer[Any]):
    """A query that says why something is stopped or removed."""

    reason = TextField(default="")


class ActionQuerySerializer(serializers.Serializer[Any]):
    """A query that names an action on an alias, and the version of a move, canary or shadow."""

    action = serializers.ChoiceField(get_args(consequences.Action))
    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER, default=None)


class ConsequencesData(TypedDict):
    """What an action would do, a sentence for each effect."""

    consequences: list[str]


class AliasQuerySerializer(serializers.Serializer[Any]):
    """A query for the aliases as they were at some time."""

    at = TypedField(Moment, default=None)


class MoveQuerySerializer(serializers.Serializer[Any]):
    """A query that narrows the history, or asks for that of a deleted model."""

    alias = TextField(default="")
    status = TextField(default="")
    deleted = QueryFlagField(default=False)


@extend_schema(tags=["Aliases"])
class AliasViewSet(ManagementViewSet):
    """Lists, moves, protects and removes a model's aliases."""

    lookup_field = "alias"

    @extend_schema(parameters=[AliasQuerySerializer], responses=AliasData)
    def list(self, request: Request, model: str) -> Response:
        """List a model's aliases, now or as they were at some time."""
        moment = self.validated_query(AliasQuerySerializer)["at"]
        return self.page(listing.aliases(model, moment), describe_alias)

    @extend_schema(responses=AliasData)
    def retrieve(self, request: Request, model: str, alias: str) -> Response:
        """Read an alias."""
        return Response(describe_alias(aliases.find_alias(find_model(model), alias)))

    @extend_schema(request=NewMoveSerializer, responses=LIVE_OR_AWAITING)
    def update(self, request: Request, model: str, alias: str) -> Response:
        """Move an alias through the gate. 202 if it is protected and awaits approval."""
        body = self.validated_body(NewMoveSerializer)
        move = aliases.request_move(
            model,
            alias,
            body["version"],
            self.who,
            reason=body["reason"],
            allow_breaking=body["allow_breaking"],
            expected=body["expected_version"],
        )
        return reply_with(move)

    @extend_schema(parameters=[ReasonQuerySerializer], responses={204: None})
    def destroy(self, request: Request, model: str, alias: str) -> Response:
        """Remove an alias."""
        reason = self.validated_query(ReasonQuerySerializer)["reason"]
        aliases.remove_alias(model, alias, self.who, reason)
        return Response(status=204)

    @extend_schema(parameters=[ActionQuerySerializer], responses=ConsequencesData)
    @action(detail=True)
    def consequences(self, request: Request, model: str, alias: str) -> Response:
        """Say what an action on an alias would do, and do nothing."""
        query = self.validated_query(ActionQuerySerializer)
        said = consequences.of_action(find_model(model), alias, query["action"], query["version"])
        return Response({"consequences": said})

    @extend_schema(request=RollbackSerializer, responses=LIVE_OR_AWAITING)
    @action(detail=True, methods=["post"])
    def rollback(self, request: Request, model: str, alias: str) -> Response:
        """Undo an alias's latest move."""
        body = self.validated_body(RollbackSerializer, optional=True)
        move = aliases.request_rollback(
            model, alias, self.who, reason=body["reason"], expected=body["expected_version"]
        )
        return reply_with(move)

    @extend_schema(request=ReasonSerializer, responses=MoveData)
    @action(detail=True, methods=["post"])
    def protect(self, request: Request, model: str, alias: str) -> Response:
        """Make an alias's moves need a second person's approval."""
        reason = self.validated_body(ReasonSerializer, optional=True)["reason"]
        return reply_with(approvals.protect(model, alias, self.who, reason))

    @extend_schema(request=ReasonSerializer, responses=MoveData)
    @action(detail=True, methods=["post"])
    def pin(self, request: Request, model: str, alias: str) -> Response:
        """Make a protected alias pin the steps of the pipelines that it serves."""
        reason = self.validated_body(ReasonSerializer, optional=True)["reason"]
        return reply_with(approvals.pin_steps(model, alias, self.who, reason))

    @extend_schema(request=ReasonSerializer, responses={202: MoveData})
    @action(detail=True, methods=["post"])
    def unprotect(self, request: Request, model: str, alias: str) -> Response:
        """Ask for an alias's protection to be lifted."""
        reason = self.validated_body(ReasonSerializer, optional=True)["reason"]
        return reply_with(approvals.request_unprotect(model, alias, self.who, reason))


@extend_schema(tags=["Aliases"])
class MoveViewSet(ManagementViewSet):
    """Shows the history of a model's aliases, and decides the moves that await approval."""

    lookup_field = "number"
    lookup_value_regex = NUMBER_REGEX

    @extend_schema(
        parameters=[MoveQuerySerializer, OpenApiParameter("status", enum=AliasMove.Status.values)],
        responses=MoveData,
    )
    def list(self, request: Request, model: str) -> Response:
        """List the history of a model's aliases, newest first, or that of a deleted model."""
        query = self.validated_query(MoveQuerySerializer)
        wanted = model, query["alias"], query["status"]
        if query["deleted"]:
            return self.page(listing.archived_moves(*wanted), lambda row: row.entry)
        return self.page(listing.moves(*wanted), describe_move)

    @extend_schema(responses=MoveDetail)
    def retrieve(self, request: Request, model: str, number: str) -> Response:
        """Read one entry of the history."""
        aliases.expire_moves()
        return Response(detail_move(_find(model, number)))

    @extend_schema(request=DecisionSerializer, responses=MoveData)
    @action(detail=True, methods=["post"])
    def approve(self, request: Request, model: str, number: str) -> Response:
        """Approve someone else's request, and wait until it is live."""
        self._check_approver()
        comment = self.validated_body(DecisionSerializer, optional=True)["comment"]
        return reply_with(approvals.approve(_find(model, number), self.who, comment))

    @extend_schema(request=DecisionSerializer, responses=MoveData)
    @action(detail=True, methods=["post"])
    def reject(self, request: Request, model: str, number: str) -> Response:
        """Reject a request that awaits approval."""
        self._check_approver()
        comment = self.validated_body(DecisionSerializer, optional=True)["comment"]
        return Response(describe_move(approvals.reject(_find(model, number), self.who, comment)))

    @extend_schema(request=DecisionSerializer, responses=MoveData)
    @action(detail=True, methods=["post"])
    def withdraw(self, request: Request, model: str, number: str) -> Response:
        """Take back your own request before it goes live."""
        comment = self.validated_body(DecisionSerializer, optional=True)["comment"]
        return Response(describe_move(approvals.withdraw(_find(model, number), self.who, comment)))

    def _check_approver(self) -> None:
        if not self.caller.may_approve:
            raise Forbidden("this needs a key made with --may-approve")


def reply_with(move: AliasMove) -> Response:
    """Wait until the move is live and reply 200, or reply 202 at once if it awaits approval."""
    move = aliases.wait_for_move(move)
    if move.status != AliasMove.Status.AWAITING:
        return Response(describe_move(move))
    location = prefixed(f"/api/v1/models/{move.model.name}/moves/{move.pk}")
    return Response(describe_move(move), 202, headers={"Location": location})


def _find(model: str, number: str) -> AliasMove:
    return history.find_move(find_model(model), int(number))
