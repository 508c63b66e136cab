"""Chooses which version answers a request to an alias that has a canary or a shadow."""

import random
import time
from collections.abc import Callable

from batchline.core.releases.policies import Challenged
from batchline.core.versions import Version
from batchline.store.telemetry.experiment_counts import Arm
from inference.experiments.reporter import reporter
from inference.serving.dispatch_request import DispatchRequest

# Gives the caller's routing key, or "". It is called only for an alias that has a canary.
Routing = Callable[[], str]


class TrafficSplit:
    """The choice for one request: `version` answers it, and a shadow may get a copy.

    Requests with the same routing key go to the same version. One with no key is assigned at
    random, together with any that it was coalesced with.
    """

    version: Version

    def __init__(
        self,
        champion: Challenged,
        routing: Routing | None,
        idempotency_key: str = "",
        streamed: bool = False,
    ) -> None:
        self.version = champion
        canary, shadow = champion.canary, champion.shadow
        self._canary, self._shadow = canary, None
        self._arm: Arm = "champion"
        # A retry of a stored request must be checked by the version that took the first try.
        key = canary and ((routing and routing()) or idempotency_key)
        if canary and canary.takes(key.encode() if key else random.randbytes(8)):
            self._arm, self.version = "canary", canary.version
        # A stream is not copied: the shadow would write its tokens into the caller's stream.
        elif shadow and not streamed and random.random() * 100 < shadow.policy.percent:
            self._shadow = shadow

    def refused(self, error: Exception) -> None:
        """Tell the canary's monitor that the request did not fit the version that was chosen."""
        if self._canary:
            reporter().monitor(self._canary).refused(self._arm, error)

    def ended(self, request: DispatchRequest, error: BaseException | None) -> None:
        """Tell the canary's monitor or the shadow's mirror how the request ended, without waiting.

        Call it once, when a checked request is answered, stored, refused or cancelled.
        """
        seconds = time.monotonic() - request.started
        if self._canary:
            reporter().monitor(self._canary).note(self._arm, request, error, seconds)
        if self._shadow and not error and not request.record:
            reporter().mirror(self.version, self._shadow).copy(request, seconds)
