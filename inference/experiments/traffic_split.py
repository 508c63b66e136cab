"""Which version answers one request, and what is learned when it has."""

import os
import random
import time
from collections.abc import Callable

from batchline.core.releases.policies import Challenged
from batchline.core.versions import Version
from inference.experiments.reporter import reporter
from inference.serving.dispatch_request import DispatchRequest

# Gives the caller's routing key, or "". It is called only for an alias that has a canary.
Routing = Callable[[], str]


class TrafficSplit:
    """`version` answers the request. With no routing key, each request is drawn afresh."""

    version: Version

    def __init__(
        self,
        champion: Challenged,
        routing: Routing | None,
        idempotency_key: str = "",
        streamed: bool = False,
    ) -> None:
        self.version = champion
        self._canary = self._shadow = None
        canary, shadow = champion.canary, champion.shadow
        # A retry of a stored request must be checked by the version that took the first try.
        key = canary and ((routing and routing()) or idempotency_key)
        if canary and canary.takes(key.encode() if key else os.urandom(8)):
            self._canary, self.version = canary, canary.version
        # A stream's items name the place that its tokens are written to.
        elif shadow and not streamed and random.random() * 100 < shadow.terms.percent:
            self._shadow = shadow

    def ended(self, request: DispatchRequest, error: BaseException | None) -> None:
        """Call once the request is answered, stored, refused or cancelled. It does not wait."""
        seconds = time.monotonic() - request.started
        if self._canary:
            reporter().monitor(self._canary).note(request, error, seconds)
        elif self._shadow and not error and not request.record:
            reporter().mirror(self.version, self._shadow).copy(request, seconds)
