"""Provides the ASGI application.

Inference routes (`inference/urls.py`) run directly on the event loop, without Django's handler or
middleware. Every other request goes to Django, behind `django_guard`.
"""

import gc
import os
import warnings
from functools import lru_cache, partial
from typing import Any

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "batchline.settings")
_django: Any = get_asgi_application()

from batchline.core.system.reservations import Reservation  # noqa: E402
from batchline.path_prefix import PREFIX, prefixed, unprefixed  # noqa: E402
from inference import control_loop  # noqa: E402
from inference.http.django_guard import guard  # noqa: E402
from inference.http.routes import (  # noqa: E402
    CACHED_PATH_LENGTH,
    MEMORY,
    Receive,
    Request,
    Scope,
    Send,
    find_route,
)
from inference.pipelines.stored import driver  # noqa: E402
from inference.pools.forwarding import start_forwarders  # noqa: E402
from inference.serving.context import serving_context  # noqa: E402
from inference.urls import ROUTES  # noqa: E402

# WhiteNoise reads the admin's small static files whole, which Django warns of.
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")

_find_route = partial(find_route, ROUTES)
_cached_route = lru_cache(maxsize=4096)(_find_route)


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer one HTTP request within a memory reservation, or run the process's lifespan."""
    if scope["type"] == "lifespan":
        await _lifespan(receive, send)
    elif scope["type"] == "http":
        if PREFIX:
            scope["path"] = unprefixed(scope["path"])
        find = _cached_route if len(scope["path"]) <= CACHED_PATH_LENGTH else _find_route
        with Reservation(MEMORY) as reservation:
            # `GeneralProtocol.reserved_bytes` reads it there.
            scope.setdefault("state", {})["reservation"] = reservation
            if found := find(scope["method"], scope["path"]):
                reply = await found[0].respond(Request(scope, receive, found[1]))
                await reply.send(send)
            else:
                await guard(_call_django, scope, receive, send)


async def _call_django(scope: Scope, receive: Receive, send: Send) -> None:
    """Call Django with the whole path, from which it makes its redirects and links."""
    await _django({**scope, "path": prefixed(scope["path"])}, receive, send)


async def _lifespan(receive: Receive, send: Send) -> None:
    """Start the process's shared services and control loop, and stop them at shutdown."""
    await receive()
    started = serving_context()
    driver()
    start_forwarders(started)
    # What start-up made lives as long as the process, so the collector need not walk it again.
    gc.freeze()
    gc.set_threshold(20_000)
    with control_loop.running():
        await send({"type": "lifespan.startup.complete"})
        await receive()
    await started.close()
    await send({"type": "lifespan.shutdown.complete"})
