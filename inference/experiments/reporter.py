"""Reports what an event loop's canary monitors and shadow mirrors have seen, twice a second."""

import asyncio
import logging
from typing import TypeVar

from django.db import DatabaseError, InterfaceError

from batchline.core.releases.policies import Canary, Shadow
from batchline.core.versions import Version
from batchline.store.connection import REDIS_ERRORS
from inference.experiments.canary_monitor import CanaryMonitor
from inference.experiments.shadow_mirror import ShadowMirror
from inference.serving.context import ServingContext, serving_context

logger = logging.getLogger(__name__)

Watcher = TypeVar("Watcher", CanaryMonitor, ShadowMirror)

_REPORT_SECONDS = 0.5


class Reporter:
    """Owns one event loop's canary monitors and shadow mirrors, and drops those that are idle."""

    def __init__(self, context: ServingContext) -> None:
        self._monitors: dict[str, CanaryMonitor] = {}
        self._mirrors: dict[str, ShadowMirror] = {}
        context.keep_running(self._run(context))

    def monitor(self, canary: Canary) -> CanaryMonitor:
        if canary.uid not in self._monitors:
            self._monitors[canary.uid] = CanaryMonitor(canary)
        return self._monitors[canary.uid]

    def mirror(self, champion: Version, shadow: Shadow) -> ShadowMirror:
        if shadow.uid not in self._mirrors:
            self._mirrors[shadow.uid] = ShadowMirror(champion, shadow)
        mirror = self._mirrors[shadow.uid]
        # Its version's pool or batching may have been edited, and a busy mirror lives on.
        mirror.shadow = shadow
        return mirror

    async def _run(self, context: ServingContext) -> None:
        try:
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                await _report(self._monitors)
                await _report(self._mirrors)
        finally:
            del _reporters[context]
            for tasks in [
                w.tasks for kind in (self._monitors, self._mirrors) for w in kind.values()
            ]:
                for task in tasks:
                    task.cancel()


async def _report(watchers: dict[str, Watcher]) -> None:
    """Have each watcher report, and log any failure.

    What could not be sent is lost. A rollback that failed is decided again with the next report.
    """
    for uid, watcher in list(watchers.items()):
        if watcher.idle:
            del watchers[uid]
            continue
        try:
            await watcher.report()
        except (DatabaseError, InterfaceError, *REDIS_ERRORS) as error:
            logger.warning("could not report on a challenger: %s", error)
        except Exception:
            logger.exception("could not report on a challenger")


_reporters: dict[ServingContext, Reporter] = {}


def reporter() -> Reporter:
    """Return the running loop's reporter. It starts on first use, and stops with its context."""
    context = serving_context()
    if context not in _reporters:
        _reporters[context] = Reporter(context)
    return _reporters[context]
