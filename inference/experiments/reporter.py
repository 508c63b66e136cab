"""One event loop's judges and mirrors, and the task that passes on what they have seen."""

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
    def __init__(self, home: ServingContext) -> None:
        self._monitors: dict[str, CanaryMonitor] = {}
        self._mirrors: dict[str, ShadowMirror] = {}
        home.keep_running(self._run(home))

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

    async def _run(self, home: ServingContext) -> None:
        try:
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                await _report(self._monitors)
                await _report(self._mirrors)
        finally:
            del _reporters[home]
            for tasks in [
                w.tasks for kind in (self._monitors, self._mirrors) for w in kind.values()
            ]:
                for task in tasks:
                    task.cancel()


async def _report(watchers: dict[str, Watcher]) -> None:
    """What cannot be passed on is lost, and a verdict is reached again with the next report."""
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
    """The running loop's, started on first use. It stops with the hub."""
    home = serving_context()
    if home not in _reporters:
        _reporters[home] = Reporter(home)
    return _reporters[home]
