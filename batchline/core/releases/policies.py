"""An alias's challengers: their terms, who gets the canary, and when it has failed."""

import hashlib
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.versions import Version

TERMS_FORMAT = 1
# Also the name of the gRPC metadata, which is in lower case.
ROUTING_HEADER = "batchline-routing-key"

Kind = Literal["canary", "shadow"]
Percent = Annotated[float, Meta(gt=0, le=100)]


class CanaryPolicy(Options, frozen=True):
    percent: Percent = 5
    # Of the items that passed their checks.
    max_error_percent: Annotated[float, Meta(ge=0, le=100)] = 5
    max_p95_ms: Annotated[float, Meta(gt=0, le=86_400_000)] | None = None
    # Fewer requests than this are never judged.
    min_requests: Annotated[int, Meta(ge=1, le=1_000_000)] = 50


class ShadowPolicy(Options, frozen=True):
    percent: Percent = 10
    # With 0, no input is kept.
    keep_inputs_hours: Annotated[float, Meta(ge=0, le=168)] = 0


POLICIES: dict[str, type[CanaryPolicy | ShadowPolicy]] = {
    "canary": CanaryPolicy,
    "shadow": ShadowPolicy,
}


class Canary(NamedTuple):
    """`uid` is new with each change of terms, so that each is judged on its own requests."""

    uid: str
    version: Version
    terms: CanaryPolicy

    def takes(self, routing_key: bytes) -> bool:
        """The same in every process. A key that one percent takes, every higher percent takes.

        Each version draws its own callers, so that the same few do not try every release.
        """
        digest = hashlib.blake2b(self.version.uid.encode() + routing_key, digest_size=6).digest()
        return int.from_bytes(digest) < self.terms.percent / 100 * 2**48


class Shadow(NamedTuple):
    uid: str
    version: Version
    terms: ShadowPolicy


class Challenged(Version, frozen=True):
    """The champion, as an alias that has a challenger resolves to it."""

    canary: Canary | None = None
    shadow: Shadow | None = None


class Tally(msgspec.Struct):
    """Of a canary's requests. Items that their caller got wrong or gave up on are left out."""

    requests: int = 0
    items: int = 0
    errors: int = 0
    # Requests that took longer than `max_p95_ms`.
    slow: int = 0


def why_failed(tally: Tally, terms: CanaryPolicy) -> str:
    """Empty while the canary is within its limits, or has had too few requests to tell."""
    if tally.requests < terms.min_requests:
        return ""
    if 100 * tally.errors > terms.max_error_percent * tally.items:
        return (
            f"{tally.errors} of {tally.items} items failed; "
            f"the limit is {terms.max_error_percent:g}%"
        )
    if 100 * tally.slow > 5 * tally.requests:
        return (
            f"{tally.slow} of {tally.requests} requests took over {terms.max_p95_ms:.10g} ms, "
            "the limit for the 95th percentile"
        )
    return ""
