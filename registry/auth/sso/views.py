"""Serves the two ends of a log-in: the button on the log-in page, and the provider's callback.

The views import `provider` only when they are called, so that no process loads Authlib to start.
"""

import logging
from datetime import timedelta

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.views import redirect_to_login
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from batchline.core.errors import BatchlineError
from registry.auth.sso import accounts

logger = logging.getLogger(__name__)

_BACKEND = "registry.auth.sso.backend.SsoBackend"
_NEXT = "sso_next"
_SECONDS_AT_PROVIDER = 1800


def start(request: HttpRequest) -> HttpResponse:
    """Send the browser to the provider, and remember the page that it asked for."""
    from registry.auth.sso import provider

    target = request.POST.get("next", "")
    if not url_has_allowed_host_and_scheme(target, {request.get_host()}, request.is_secure()):
        target = reverse("admin:index")
    # The expiry below must not prolong a session that has logged in.
    if auth.SESSION_KEY in request.session:
        auth.logout(request)
    try:
        response = provider.send_to_provider(request, request.build_absolute_uri(reverse("sso")))
    except BatchlineError as error:
        return _refuse(request, error, target)
    # Anyone can make such a session, so it must not pile up.
    request.session.clear_expired()
    request.session.set_expiry(_SECONDS_AT_PROVIDER)
    request.session[_NEXT] = target
    return response


@never_cache
@require_GET
def callback(request: HttpRequest) -> HttpResponse:
    """Log in the person who comes back from the provider, or say on the log-in page why not."""
    if not settings.BATCHLINE_OIDC_ISSUER:
        raise Http404
    from registry.auth.sso import provider

    target = request.session.get(_NEXT) or reverse("admin:index")
    try:
        user = accounts.admit(provider.identify(request))
    except BatchlineError as error:
        logger.info("refused a log-in: %r", str(error))
        return _refuse(request, error, target)
    # Another tab's unfinished log-in goes too.
    request.session.flush()
    auth.login(request, user, _BACKEND)
    # A fixed time, which using the session does not move: groups are read only at a log-in.
    lifetime = timedelta(seconds=settings.BATCHLINE_OIDC_SESSION_SECONDS)
    request.session.set_expiry(timezone.now() + lifetime)
    return HttpResponseRedirect(target)


def _refuse(request: HttpRequest, error: BatchlineError, target: str) -> HttpResponse:
    messages.error(request, str(error))
    return redirect_to_login(target)
