"""Tells DRF which key is calling, and whether it may use the management API."""

from typing import TYPE_CHECKING

from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from batchline.core.errors import Forbidden
from registry.auth.keys import Caller, bearer_token, find_caller
from registry.models import ApiKey

if TYPE_CHECKING:
    from rest_framework.views import APIView


class KeyAuthentication(BaseAuthentication):
    """Finds the request's bearer key, and sets `request.auth` to its `Caller`.

    A key that is missing, unknown, revoked or expired is an error: no caller is anonymous.
    """

    def authenticate(self, request: Request) -> tuple[None, Caller]:
        caller = find_caller(bearer_token(request.META.get("HTTP_AUTHORIZATION", "")))
        caller.check_current()
        return None, caller


class CanManage(BasePermission):
    """Refuses a key that lacks the scope `manage`, and says how to make one that has it."""

    def has_permission(self, request: Request, view: "APIView") -> bool:
        if caller_of(request).scope != ApiKey.Scope.MANAGE:
            raise Forbidden(
                "this route needs a key with the scope manage; "
                "`batchline key create NAME --scope manage` makes one"
            )
        return True


def caller_of(request: Request) -> Caller:
    """Return the `Caller` that `KeyAuthentication` found for the request."""
    caller: object = request.auth
    assert isinstance(caller, Caller)
    return caller
