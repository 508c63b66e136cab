"""Sends a browser to the provider, and learns from its return who the person is.

Authlib does the protocol: discovery, the code flow with PKCE, and the checks of the state and of
the ID token's signature, issuer, audience, nonce and expiry.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingStateError
from authlib.integrations.django_client import OAuth
from django.conf import settings
from django.http import HttpRequest, HttpResponse
from joserfc.errors import JoseError
from requests import RequestException

from batchline.core.errors import Unauthenticated
from registry.auth.sso.accounts import Person

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
# How long the provider's addresses and keys are cached, and so how long a withdrawn key is trusted.
_CACHED_SECONDS = 300


def send_to_provider(request: HttpRequest, callback: str) -> HttpResponse:
    """Return the redirect that starts a log-in. The provider sends the browser to `callback`."""
    with _explained():
        response: HttpResponse = _client().authorize_redirect(request, callback)
    return response


def identify(request: HttpRequest) -> Person:
    """Return the person who came back from the provider, or raise Unauthenticated."""
    client, groups_claim = _client(), settings.BATCHLINE_OIDC_GROUPS_CLAIM
    with _explained():
        token = client.authorize_access_token(request)
        # Authlib puts the checked claims of the ID token there.
        claims = token["userinfo"] if "id_token" in token else None
        if not claims:
            raise ValueError("the reply has no ID token")
        if groups_claim in (claims.get("_claim_names") or ()):
            # Entra ID does this past 200 groups. Read as "no groups", it would take all away.
            raise ValueError("the provider sent a link in place of the groups; have it send fewer")
        if _find(claims, groups_claim) is None and "userinfo_endpoint" in client.server_metadata:
            claims = {**client.userinfo(token=token), **claims}
    return _person(claims, _find(claims, groups_claim))


def _person(claims: Mapping[str, Any], groups: object) -> Person:
    def text(name: str) -> str:
        return value if isinstance(value := claims.get(name), str) else ""

    if not text("sub"):
        raise Unauthenticated("Single sign-on failed: the provider did not say who you are.")
    # A lone group may come as text, and Zitadel's roles are the keys of an object.
    listed = groups if isinstance(groups, list | dict) else [groups]
    email = text("email") if claims.get("email_verified") in (True, "true") else ""
    return Person(
        subject=text("sub"),
        name=text("preferred_username") or email or text("sub"),
        email=email,
        first_name=text("given_name"),
        last_name=text("family_name"),
        groups=frozenset(group for group in listed if isinstance(group, str)),
    )


def _find(claims: Mapping[str, Any], name: str) -> object:
    """Return the claim of this name, or else the one at this path, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    inner = claims.get(first)
    return _find(inner, rest) if isinstance(inner, dict) else None


@contextmanager
def _explained() -> Iterator[None]:
    """Log why a step failed, and raise Unauthenticated with a sentence for the log-in page.

    The page never quotes the cause, since anyone can write one into a link to the callback.
    """
    try:
        yield
    except MismatchingStateError:
        raise Unauthenticated("This log-in has expired, or began in another browser.") from None
    except (AuthlibBaseError, JoseError, RequestException, RuntimeError, ValueError) as error:
        logger.warning("single sign-on failed: %r", f"{type(error).__name__}: {error}"[:500])
        if getattr(error, "error", "") == "access_denied":
            raise Unauthenticated("The provider did not let you in.") from None
        raise Unauthenticated("Single sign-on failed. The server's log says why.") from None


def _client() -> Any:
    return _cached_client(
        settings.BATCHLINE_OIDC_ISSUER,
        settings.BATCHLINE_OIDC_CLIENT_ID,
        settings.BATCHLINE_OIDC_CLIENT_SECRET,
        time.time() // _CACHED_SECONDS,
    )


@lru_cache(maxsize=1)
def _cached_client(issuer: str, client_id: str, client_secret: str, _period: float) -> Any:
    return OAuth().register(
        "oidc",
        client_id=client_id,
        client_secret=client_secret,
        # Authlib refuses a document that names another issuer.
        server_metadata_url=f"{issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(settings.BATCHLINE_OIDC_SCOPES),
            "code_challenge_method": "S256",
            "default_timeout": _TIMEOUT_SECONDS,
            "max_redirects": 0,
        },
    )
