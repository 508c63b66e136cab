"""A local OpenID Connect provider: oidc-provider-mock, in a thread of this process."""

from contextlib import contextmanager
from operator import attrgetter
from urllib.parse import quote

import httpx
import pytest


class Provider:
    def __init__(self, url, http):
        self.url, self.http = url, http

    def add_client(self, *callbacks):
        """The id and the secret of a client, which may send people back only to `callbacks`."""
        reply = self.http.post(f"{self.url}/oauth2/clients", json={"redirect_uris": callbacks})
        return reply.json()["client_id"], reply.json()["client_secret"]

    def set_person(self, subject, **claims):
        address = f"{self.url}/users/{quote(subject, safe='')}"
        self.http.put(address, json=claims).raise_for_status()


@contextmanager
def running_provider():
    from oidc_provider_mock import run_server_in_thread

    with pytest.MonkeyPatch.context() as patch, httpx.Client(trust_env=False) as http:
        # The provider's half of Authlib otherwise insists on HTTPS.
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        _adapt_to_authlib(patch)
        with run_server_in_thread(require_client_registration=True, require_nonce=True) as server:
            yield Provider(f"http://localhost:{server.server_port}", http)


def _adapt_to_authlib(patch):
    """Give the mock the hooks for providers that Authlib 1.10 has renamed. No client uses them.

    Without this the mock, up to its 0.4.8, needs an environment of its own with an older Authlib.
    """
    from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
    from joserfc.jwk import RSAKey
    from oidc_provider_mock._app import OpenIDCode

    def claims(self, client):
        return {"iss": self.get_jwt_config(None)["iss"], "aud": [client.get_client_id()]}

    def key(self, _):
        return RSAKey.import_key(self.get_jwt_config(None)["key"])

    # Its releases for Python 3.12 and later have these two.
    for name, hook in {"get_client_claims": claims, "resolve_client_private_key": key}.items():
        if name not in vars(OpenIDCode):
            patch.setattr(OpenIDCode, name, hook)
    for name in ("data", "redirect_uri"):
        moved = property(attrgetter(f"payload.{name}"))
        patch.setattr(FlaskOAuth2Request, name, moved, raising=False)
