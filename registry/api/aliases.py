"""/api/v1/models/{name}/aliases and /moves"""

from typing import Annotated

from msgspec import Meta
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.names import check_name
from batchline.core.options import Options
from registry import aliases
from registry.api.base import ManagementView
from registry.describe import describe_alias, describe_move
from registry.models import Alias as AliasRow
from registry.resolve import find_model


class Target(Options, frozen=True):
    version: Annotated[int, Meta(ge=1, le=999_999_999)]


class Aliases(ManagementView):
    def get(self, request: Request, model: str) -> Response:
        return self.page(AliasRow.brief().filter(model=find_model(model)), describe_alias)


class Alias(ManagementView):
    def get(self, request: Request, model: str, alias: str) -> Response:
        return Response(describe_alias(aliases.find_alias(find_model(model), alias)))

    def put(self, request: Request, model: str, alias: str) -> Response:
        move = aliases.request_move(model, alias, self.read(Target).version, self.who)
        return Response(describe_move(aliases.wait_for_move(move)))

    def delete(self, request: Request, model: str, alias: str) -> Response:
        aliases.remove_alias(model, alias, self.who)
        return Response(status=204)


class Rollback(ManagementView):
    def post(self, request: Request, model: str, alias: str) -> Response:
        move = aliases.request_rollback(model, alias, self.who)
        return Response(describe_move(aliases.wait_for_move(move)))


class Moves(ManagementView):
    def get(self, request: Request, model: str) -> Response:
        aliases.expire_moves()
        moves = find_model(model).moves.order_by("-pk")
        if alias := request.query_params.get("alias"):
            moves = moves.filter(alias=check_name(alias, "alias"))
        return self.page(moves, describe_move)
