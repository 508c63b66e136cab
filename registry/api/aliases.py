"""/api/v1/models/{name}/aliases and /moves"""

from typing import Annotated

from msgspec import Meta
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options, parse_options
from batchline.core.errors import Forbidden
from registry.api.base import ManagementView, Moment
from registry.api.contract import Page, declare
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
from registry.releases import aliases, approvals, history
from registry.versions.resolve import find_model

Reason = Annotated[str, Meta(max_length=history.MAX_REASON)]
Expected = Annotated[int, Meta(ge=0, le=999_999_999)]
_MOVED = {200: MoveData, 202: MoveData}


class Why(Options, frozen=True):
    reason: Reason = ""


class Target(Options, frozen=True):
    version: Annotated[int, Meta(ge=1, le=999_999_999)]
    reason: Reason = ""
    allow_breaking: bool = False
    expected_version: Expected | None = None


class Undo(Why, frozen=True):
    expected_version: Expected | None = None


class Decision(Options, frozen=True):
    comment: Reason = ""


def reply_with(move: AliasMove) -> Response:
    """200 once the move is live, or 202 at once if it awaits approval."""
    move = aliases.wait_for_move(move)
    if move.status != AliasMove.Status.AWAITING:
        return Response(describe_move(move))
    location = f"/api/v1/models/{move.model.name}/moves/{move.pk}"
    return Response(describe_move(move), 202, headers={"Location": location})


class Aliases(ManagementView):
    @declare(Page[AliasData], query={"at": Moment})
    def get(self, request: Request, model: str) -> Response:
        """List a model's aliases, now or as they were at some time."""
        at = request.query_params.get("at")
        moment = None if at is None else parse_options(at, Moment, "at")
        return self.page(listing.aliases(model, moment), describe_alias)


class Alias(ManagementView):
    @declare(AliasData)
    def get(self, request: Request, model: str, alias: str) -> Response:
        """Read an alias."""
        return Response(describe_alias(aliases.find_alias(find_model(model), alias)))

    @declare(_MOVED, body=Target)
    def put(self, request: Request, model: str, alias: str) -> Response:
        """Move an alias through the gate. 202 if it is protected and awaits approval."""
        body = self.read(Target)
        move = aliases.request_move(
            model,
            alias,
            body.version,
            self.who,
            reason=body.reason,
            allow_breaking=body.allow_breaking,
            expected=body.expected_version,
        )
        return reply_with(move)

    @declare({204: None})
    def delete(self, request: Request, model: str, alias: str) -> Response:
        """Remove an alias."""
        aliases.remove_alias(model, alias, self.who)
        return Response(status=204)


class Rollback(ManagementView):
    @declare(_MOVED, body=Undo)
    def post(self, request: Request, model: str, alias: str) -> Response:
        """Undo an alias's latest move."""
        body = self.read_if_sent(Undo)
        move = aliases.request_rollback(
            model, alias, self.who, reason=body.reason, expected=body.expected_version
        )
        return reply_with(move)


class Protect(ManagementView):
    @declare(MoveData, body=Why)
    def post(self, request: Request, model: str, alias: str) -> Response:
        """Make an alias's moves need a second person's approval."""
        return reply_with(approvals.protect(model, alias, self.who, self.read_if_sent(Why).reason))


class Unprotect(ManagementView):
    @declare({202: MoveData}, body=Why)
    def post(self, request: Request, model: str, alias: str) -> Response:
        """Ask for an alias's protection to be lifted."""
        reason = self.read_if_sent(Why).reason
        return reply_with(approvals.request_unprotect(model, alias, self.who, reason))


class Moves(ManagementView):
    @declare(Page[MoveData], query={"alias": str, "status": AliasMove.Status, "deleted": bool})
    def get(self, request: Request, model: str) -> Response:
        """List the history of a model's aliases, newest first, or that of a deleted model."""
        query = request.query_params
        wanted = model, query.get("alias", ""), query.get("status", "")
        if query.get("deleted") in ("true", "1"):
            return self.page(listing.archived_moves(*wanted), lambda row: row.entry)
        return self.page(listing.moves(*wanted), describe_move)


class Move(ManagementView):
    @declare(MoveDetail)
    def get(self, request: Request, model: str, number: str) -> Response:
        """Read one entry of the history."""
        aliases.expire_moves()
        return Response(detail_move(_find(model, number)))


class Approve(ManagementView):
    @declare(MoveData, body=Decision)
    def post(self, request: Request, model: str, number: str) -> Response:
        """Approve someone else's request, and wait until it is live."""
        _check_approver(self)
        comment = self.read_if_sent(Decision).comment
        return reply_with(approvals.approve(_find(model, number), self.who, comment))


class Reject(ManagementView):
    @declare(MoveData, body=Decision)
    def post(self, request: Request, model: str, number: str) -> Response:
        """Reject a request that awaits approval."""
        _check_approver(self)
        comment = self.read_if_sent(Decision).comment
        return Response(describe_move(approvals.reject(_find(model, number), self.who, comment)))


class Withdraw(ManagementView):
    @declare(MoveData, body=Decision)
    def post(self, request: Request, model: str, number: str) -> Response:
        """Take back your own request before it goes live."""
        comment = self.read_if_sent(Decision).comment
        return Response(describe_move(approvals.withdraw(_find(model, number), self.who, comment)))


def _find(model: str, number: str) -> AliasMove:
    return history.find_move(find_model(model), int(number))


def _check_approver(view: ManagementView) -> None:
    if not view.caller.may_approve:
        raise Forbidden("this needs a key made with --may-approve")
