"""/api/v1/models/{name}/aliases/{alias}/canary and /shadow, and /comparisons"""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.releases.policies import CanaryPolicy, ShadowPolicy
from registry.api.aliases import Reason, reply_with
from registry.api.base import ManagementView
from registry.api.contract import declare
from registry.queries.describe import MoveData
from registry.releases import challengers, evidence
from registry.releases.evidence import ChallengerData, ComparisonData

_Number = Annotated[int, Meta(ge=1, le=999_999_999)]


class NewCanary(CanaryPolicy, frozen=True, kw_only=True):
    version: _Number
    reason: Reason = ""
    allow_breaking: bool = False


class NewShadow(ShadowPolicy, frozen=True, kw_only=True):
    version: _Number
    reason: Reason = ""


class _Challenger(ManagementView):
    kind: str

    @declare(ChallengerData)
    def get(self, request: Request, model: str, alias: str) -> Response:
        """Its version and terms, and how a canary's recent requests went."""
        row = challengers.find_challenger(model, alias, self.kind)
        return Response(evidence.describe_challenger(row))

    @declare({204: None}, query={"reason": str})
    def delete(self, request: Request, model: str, alias: str) -> Response:
        """Stop it at once."""
        reason = request.query_params.get("reason", "")
        challengers.stop_challenger(model, alias, self.kind, self.who, reason)
        return Response(status=204)

    def start(self, model: str, alias: str, body: NewCanary | NewShadow) -> Response:
        move = challengers.request_challenger(model, alias, self.kind, self.who, **asdict(body))
        return reply_with(move)


class Canary(_Challenger):
    kind = "canary"

    @declare({200: MoveData, 202: MoveData}, body=NewCanary)
    def put(self, request: Request, model: str, alias: str) -> Response:
        """Start or change a canary, through the gate. 202 means that it awaits approval."""
        return self.start(model, alias, self.read(NewCanary))


class Shadow(_Challenger):
    kind = "shadow"

    @declare(MoveData, body=NewShadow)
    def put(self, request: Request, model: str, alias: str) -> Response:
        """Start or change a shadow, through the gate."""
        return self.start(model, alias, self.read(NewShadow))


class Comparison(ManagementView):
    @declare(ComparisonData)
    def get(self, request: Request, model: str, champion: str, challenger: str) -> Response:
        """What a shadow has shown of two versions, each given by its number or an alias."""
        return Response(evidence.compare(*evidence.find_pair(model, champion, challenger)))

    @declare({204: None})
    def delete(self, request: Request, model: str, champion: str, challenger: str) -> Response:
        """Delete the comparison, and any inputs that it keeps."""
        evidence.forget(*evidence.find_pair(model, champion, challenger))
        return Response(status=204)
