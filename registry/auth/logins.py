"""Limits failed admin log-ins, without letting a stranger lock out the account's owner.

A browser that has logged in to an account carries a signed cookie, and has an allowance of its own
for that account. All other clients share allowances by address and by account.
"""

import ipaddress
import re
import secrets
import unicodedata
from collections.abc import Callable
from datetime import timedelta

from django.conf import settings
from django.contrib.admin.forms import AdminAuthenticationForm
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.crypto import salted_hmac

from registry.auth.sso.accounts import is_linked
from registry.models import LoginAttempt

WINDOW = timedelta(minutes=10)
PER_ACCOUNT_AND_SOURCE = 5
PER_SOURCE = 30
PER_ACCOUNT = 50
_COOKIE = "batchline_browser"
_COOKIE_AGE = timedelta(days=365)
_REFUSED = "too_many_attempts"
_WITH_PORT = re.compile(r"([0-9.]+):[0-9]+|\[(.+)\](?::[0-9]+)?")


class LoginForm(AdminAuthenticationForm):
    """The admin's log-in form, which counts attempts and refuses those past the limits."""

    def clean(self) -> dict[str, object]:
        name = self.cleaned_data.get("username")
        if not (name and self.cleaned_data.get("password")):
            return super().clean()
        assert self.request
        attempt = _begin(self.request, name)
        cleaned = super().clean()
        LoginAttempt.objects.filter(account=attempt.account, source=attempt.source).delete()
        return cleaned

    def confirm_login_allowed(self, user: User) -> None:
        """Refuse an account that the provider answers for: a password would outlast its groups."""
        if is_linked(user):
            raise ValidationError("This account logs in with single sign-on.")
        super().confirm_login_allowed(user)


def limit_attempts(
    request: HttpRequest, log_in: Callable[[HttpRequest], HttpResponse]
) -> HttpResponse:
    """Call a log-in view that uses LoginForm, and finish its response.

    A refused attempt gets the status 429. A successful one gets the browser's signed cookie.
    """
    response = log_in(request)
    form = (getattr(response, "context_data", None) or {}).get("form")
    if form and form.has_error("__all__", _REFUSED):
        response.status_code = 429
        response["Retry-After"] = WINDOW.seconds
    elif request.method == "POST" and not form and request.user.is_authenticated:
        # An unfinished single sign-on leaves a short one.
        request.session.set_expiry(None)
        response.set_signed_cookie(
            _COOKIE,
            secrets.token_hex(16),
            salt=_digest(request.user.get_username()),
            max_age=_COOKIE_AGE,
            path=request.path,
            secure=request.is_secure(),
            httponly=True,
            samesite="Lax",
        )
    return response


def _begin(request: HttpRequest, name: str) -> LoginAttempt:
    """Count the attempt before its password is checked, so that parallel attempts count too."""
    account = _digest(name)
    browser = request.get_signed_cookie(_COOKIE, None, salt=account, max_age=_COOKIE_AGE)
    source = _digest(browser or _network(request))
    if browser:
        account = source
    attempts = LoginAttempt.objects
    attempts.filter(created_at__lt=timezone.now() - WINDOW).delete()
    attempt = attempts.create(account=account, source=source)
    if (
        attempts.filter(account=account, source=source).count() > PER_ACCOUNT_AND_SOURCE
        or attempts.filter(source=source).count() > PER_SOURCE
        or attempts.filter(account=account).count() > PER_ACCOUNT
    ):
        # A refused attempt tried no password, and does not prolong the wait.
        attempt.delete()
        message = f"Too many failed attempts. Try again in {WINDOW.seconds // 60} minutes."
        if not browser and len(_forwarders(request)) > 1:
            message += (
                " They are counted by the last address in X-Forwarded-For. If that is a"
                " balancer's, the server's owner must name it in BATCHLINE_TRUSTED_PROXIES."
            )
        raise ValidationError(message, _REFUSED)
    return attempt


def _network(request: HttpRequest) -> str:
    """Return the caller's address or, for IPv6, its /64, since one subscriber gets a whole /64."""
    entry = _forwarders(request)[-1]
    address = _address(entry)
    if isinstance(address, ipaddress.IPv6Address):
        return str(ipaddress.IPv6Network((int(address), 64), strict=False))
    return str(address or entry)


def _forwarders(request: HttpRequest) -> list[str]:
    """Return the addresses that the request came through, without the trusted proxies.

    Only the last is reliable: the client may have written the others.
    """
    peer: str = request.META.get("REMOTE_ADDR", "")
    if not settings.SECURE_PROXY_SSL_HEADER:
        return [peer]
    entries = [entry.strip() for entry in request.headers.get("X-Forwarded-For", peer).split(",")]
    while len(entries) > 1 and (address := _address(entries[-1])):
        if not any(address in network for network in settings.BATCHLINE_TRUSTED_PROXIES):
            break
        entries.pop()
    return entries


def _address(entry: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an address that may have a port, as in `192.0.2.7:5123` or `[2001:db8::7]:5123`."""
    with_port = _WITH_PORT.fullmatch(entry)
    try:
        address = ipaddress.ip_address(with_port[1] or with_port[2] if with_port else entry)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _digest(text: str) -> str:
    normal = unicodedata.normalize("NFKC", text).encode(errors="replace")
    return salted_hmac("batchline.logins", normal, algorithm="sha256").hexdigest()
