"""Defines the policies of canaries and shadows: who is sent to one, and when it has failed."""

import hashlib
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.versions import Version

POLICY_FORMAT = 1
# Also the name of the gRPC metadata, which is in lower case.
ROUTING_HEADER = "batchline-routing-key"

Kind = Literal["canary", "shadow"]
Percent = Annotated[float, Meta(gt=0, le=100)]


class CanaryPolicy(Options, frozen=True):
    """Sets a canary's share of requests, and the limits past which it is rolled back."""

    percent: Percent = 5
    # Of the items that passed their checks.
    max_error_percent: Annotated[float, Meta(ge=0, le=100)] = 5
    max_p95_ms: Annotated[float, Meta(gt=0, le=86_400_000)] | None = None
    # It is never rolled back on fewer requests than this.
    min_requests: Annotated[int, Meta(ge=1, le=1_000_000)] = 50

    def in_words(self) -> str:
        slow = f", or if over 5% of its requests take more than {self.max_p95_ms or 0:,.10g} ms"
        return (
            f"It answers {self.percent:g}% of the requests. After {self.min_requests:,} of them, "
            f"it rolls back if over {self.max_error_percent:g}% of its valid items fail"
            f"{slow if self.max_p95_ms else ''}."
        )


class ShadowPolicy(Options, frozen=True):
    """Sets the share of requests that a shadow gets, and how long their inputs are kept."""

    percent: Percent = 10
    # With 0, no input is kept.
    keep_inputs_hours: Annotated[float, Meta(ge=0, le=168)] = 0

    def in_words(self) -> str:
        hours = self.keep_inputs_hours
        kept = f"the inputs that differ most for {hours:g} h" if hours else "no inputs"
        return f"It gets copies of {self.percent:g}% of the requests, and keeps {kept}."


POLICIES: dict[str, type[CanaryPolicy | ShadowPolicy]] = {
    "canary": CanaryPolicy,
    "shadow": ShadowPolicy,
}


class Canary(NamedTuple):
    """A running canary: a version that answers a share of an alias's requests.

    `uid` is new whenever the policy changes, so that each policy is held to its own requests.
    """

    uid: str
    version: Version
    policy: CanaryPolicy

    def takes(self, routing_key: bytes) -> bool:
        """Return whether the canary answers this routing key. Every process decides alike.

        A key that one percentage takes, every higher one takes too. Each version gets a different
        set of keys, so that the same few callers do not try every release.
        """
        digest = hashlib.blake2b(self.version.uid.encode() + routing_key, digest_size=6).digest()
        return int.from_bytes(digest) < self.policy.percent / 100 * 2**48


class Shadow(NamedTuple):
    """A running shadow: a version that gets copies of an alias's items, and answers no caller."""

    uid: str
    version: Version
    policy: ShadowPolicy


class Challenged(Version, frozen=True):
    """The champion with its canary or shadow. An alias that has one resolves to this."""

    canary: Canary | None = None
    shadow: Shadow | None = None


class Tally(msgspec.Struct):
    """Counts a canary's requests. Items that their caller got wrong or gave up on are left out."""

    requests: int = 0
    items: int = 0
    errors: int = 0
    # Requests that took longer than `max_p95_ms`.
    slow: int = 0


def why_failed(tally: Tally, policy: CanaryPolicy) -> str:
    """Return which limit a canary has broken, or "" if none, or if it has too few requests."""
    if tally.requests < policy.min_requests:
        return ""
    if 100 * tally.errors > policy.max_error_percent * tally.items:
        return (
            f"{tally.errors} of {tally.items} items failed; "
            f"the limit is {policy.max_error_percent:g}%"
        )
    if 100 * tally.slow > 5 * tally.requests:
        return (
            f"{tally.slow} of {tally.requests} requests took over {policy.max_p95_ms:.10g} ms, "
            "the limit for the 95th percentile"
        )
    return ""
