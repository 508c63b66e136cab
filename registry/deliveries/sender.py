"""Posts the deliveries that are due, many at once, and retries those that fail."""

import asyncio
import logging
import random
import time
from collections import Counter
from contextlib import aclosing
from datetime import timedelta
from functools import cached_property

import httpx
from django.db import transaction
from django.utils import timezone

from batchline.core.errors import BatchlineError, NotFound
from registry.deliveries import check_callback_url
from registry.deliveries.signing import keep_shared_secrets, keys_of, signed_headers
from registry.models.delivery import Delivery, DeliveryAttempt
from registry.models.fields import storable

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10.0
# The pause doubles from a second up to the longest, so that the attempts span about a day.
MAX_ATTEMPTS = 24
_LONGEST_PAUSE_SECONDS = 2 * 3600
_LEASE = timedelta(seconds=30)
# Attempts in flight from one process. There is no overall limit, since slow receivers could
# use it up.
_PER_URL = 8
_PER_ORIGIN = 32
_REPLY_BYTES = 300

# The attempt, and the least pause before the next; None if there should be no next.
Outcome = tuple[DeliveryAttempt, float | None]


class DeliverySender:
    """Leases due deliveries, posts them concurrently, and records each attempt.

    Its event loop runs only while `deliver` waits, so its database queries need no other thread.
    """

    def __init__(self) -> None:
        self._in_flight: dict[asyncio.Task[Outcome], Delivery] = {}
        self._has_begun = False

    def deliver(self) -> bool:
        """Start the attempts that are due, and record those that end. Return False when idle."""
        if not self._has_begun:
            # Only a process that signs is sure to have the installation's secrets.
            keep_shared_secrets()
            self._has_begun = True
        self._begin_due()
        if not self._in_flight:
            return False
        ended, _ = self._loop.run_until_complete(asyncio.wait(self._in_flight, timeout=0.2))
        outcomes = [(self._in_flight.pop(task), task.result()) for task in ended]
        for delivery, outcome in outcomes:
            _record(delivery, *outcome)
        return True

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    @cached_property
    def _transport(self) -> httpx.AsyncHTTPTransport:
        """Return a bare transport, which follows no redirect, uses no proxy and keeps no cookie."""
        return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    def _begin_due(self) -> None:
        now = timezone.now()
        urls = Counter(delivery.url for delivery in self._in_flight.values())
        origins = Counter(delivery.origin for delivery in self._in_flight.values())
        due = Delivery.objects.filter(status=Delivery.Status.PENDING, due_at__lte=now)
        while found := list(
            due.exclude(url__in=[url for url in urls if urls[url] >= _PER_URL])
            .exclude(origin__in=[origin for origin in origins if origins[origin] >= _PER_ORIGIN])
            .order_by("due_at")[:_PER_URL]
        ):
            for delivery in found:
                if urls[delivery.url] >= _PER_URL or origins[delivery.origin] >= _PER_ORIGIN:
                    continue
                unclaimed = due.filter(pk=delivery.pk, tries=delivery.tries)
                delivery.tries += 1
                if unclaimed.update(tries=delivery.tries, due_at=timezone.now() + _LEASE):
                    keys = keys_of(delivery)
                    task = self._loop.create_task(self._attempt(delivery, keys))
                    self._in_flight[task] = delivery
                    urls[delivery.url] += 1
                    origins[delivery.origin] += 1

    async def _attempt(self, delivery: Delivery, keys: list[bytes]) -> Outcome:
        attempt = DeliveryAttempt(delivery=delivery, started_at=timezone.now())
        start = time.monotonic()
        pause: float | None = 0
        try:
            if not keys:
                raise NotFound("its webhook was removed")
            check_callback_url(delivery.url)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                pause = await self._post(delivery, keys, attempt)
        except BatchlineError as error:
            attempt.error, pause = str(error), None
        except TimeoutError:
            attempt.error = f"no answer within {TIMEOUT_SECONDS:g} s"
        except Exception as error:
            # Not all that the network raises is one of httpx's errors.
            attempt.error = f"{type(error).__name__}: {error}"[:_REPLY_BYTES]
        attempt.error = storable(attempt.error)
        attempt.milliseconds = round((time.monotonic() - start) * 1000)
        return attempt, pause

    async def _post(
        self, delivery: Delivery, keys: list[bytes], attempt: DeliveryAttempt
    ) -> float | None:
        body = delivery.body.encode()
        headers = signed_headers(keys, delivery.uid, int(time.time()), body)
        headers |= {"Content-Type": "application/json", "User-Agent": "batchline"}
        request = httpx.Request("POST", delivery.url, headers=headers, content=body)
        async with aclosing(await self._transport.handle_async_request(request)) as reply:
            attempt.status = reply.status_code
            if reply.is_redirect:
                attempt.error = "redirects are not followed"
            elif not reply.is_success:
                start = await anext(reply.aiter_raw(_REPLY_BYTES), b"")
                attempt.error = start.decode(errors="replace").strip() or reply.reason_phrase
        asked = reply.headers.get("Retry-After", "")
        return None if reply.status_code == 410 else float(asked) if asked.isdecimal() else 0


def _record(delivery: Delivery, attempt: DeliveryAttempt, pause: float | None) -> None:
    status, due_at = Delivery.Status.PENDING, timezone.now()
    if attempt.status and httpx.codes.is_success(attempt.status):
        status = Delivery.Status.DONE
    elif pause is None or delivery.tries >= MAX_ATTEMPTS:
        status = Delivery.Status.FAILED
        logger.warning("gave up on a delivery: %s", attempt, extra={"delivery": delivery.uid})
    else:
        pause = max(pause, 2 ** (delivery.tries - 1) * random.uniform(1, 1.2))
        due_at += timedelta(seconds=min(pause, _LONGEST_PAUSE_SECONDS))
    with transaction.atomic():
        attempt.save()
        # If the lease ran out, another process has begun a later attempt, and decides.
        Delivery.objects.filter(pk=delivery.pk, tries=delivery.tries).update(
            status=status, due_at=due_at
        )
