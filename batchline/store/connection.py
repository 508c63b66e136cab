"""Makes Redis clients from a URL, for threads or for an event loop.

redis-py reads `redis://`, `rediss://` and `unix://`. A Sentinel URL is
`redis+sentinel://[user:password@]host:port[,host:port]/service[/db]`, or `rediss+sentinel://` with
TLS; `?sentinel_password=` is the sentinels' own password.
"""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from batchline.core.errors import BatchlineError, Unavailable
from batchline.core.system.disk import DiskFull, is_disk_full

REDIS_ERRORS = (redis.RedisError, OSError)
DISK_FAILS = "Redis cannot write to its disk, which is full or failing; make room there"
# Above the longest blocking read. A command is never sent twice: its reply may be what was lost.
TIMEOUT_SECONDS = 5
_OPTIONS: dict[str, Any] = {
    "socket_timeout": TIMEOUT_SECONDS,
    "socket_connect_timeout": 1,
    "protocol": 2,
}


@dataclass(frozen=True)
class SentinelAddress:
    """The parts of a Sentinel URL, with the connection options for Redis and for the sentinels."""

    sentinels: list[tuple[str, int]]
    service: str
    options: dict[str, Any]
    sentinel_options: dict[str, Any]


def parse_sentinel_url(url: str) -> SentinelAddress | None:
    """Parse a Sentinel URL. Return None for a URL that names Redis itself."""
    scheme, _, rest = url.partition("://")
    if scheme in ("redis", "rediss", "unix"):
        return None
    if scheme not in ("redis+sentinel", "rediss+sentinel"):
        message = "expected a redis://, rediss://, unix:// or redis+sentinel:// URL"
        raise BatchlineError(message, "BATCHLINE_REDIS_URL")
    location, _, query = rest.partition("?")
    authority, _, path = location.partition("/")
    credentials, at, hosts = authority.rpartition("@")
    service, _, database = path.partition("/")
    if not service:
        raise BatchlineError("a Sentinel URL needs /service after its hosts", "BATCHLINE_REDIS_URL")
    plain = f"{scheme.removesuffix('+sentinel')}://{credentials}{at}/{database or 0}?{query}"
    options: dict[str, Any] = dict(parse_url(plain))  # type: ignore[no-untyped-call]
    if options.pop("connection_class", None):
        options["ssl"] = True
    sentinel_options = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinel_options |= {"password": options.pop("sentinel_password", None)}
    sentinel_options |= {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinels = [(address.hostname or "", address.port or 26379) for address in addresses]
    return SentinelAddress(sentinels, service, options, sentinel_options)


def connect(url: str) -> redis.Redis:
    """Return a thread-safe client, which connects on first use."""
    client: redis.Redis = _connect(url, redis, Retry(NoBackoff(), 0))
    return client


def connect_async(url: str) -> redis.asyncio.Redis:
    """Return a client for the running event loop."""
    client: redis.asyncio.Redis = _connect(
        url, redis.asyncio, redis.asyncio.retry.Retry(NoBackoff(), 0)
    )
    return client


def _connect(url: str, library: Any, retry: object) -> Any:
    options = _OPTIONS | {"retry": retry, "max_connections": 10_000}
    address = parse_sentinel_url(url)
    if address is None:
        return library.Redis.from_url(url, **options)
    sentinel_options = address.sentinel_options | {"retry": retry}
    sentinel = library.Sentinel(address.sentinels, sentinel_kwargs=sentinel_options)
    return sentinel.master_for(address.service, **options | address.options)


def unavailable(error: Exception) -> Unavailable:
    """Return the error that a caller gets when Redis fails. It does not reveal the address."""
    if str(error).startswith("MISCONF") or is_disk_full(error):
        return DiskFull(DISK_FAILS)
    if isinstance(error, redis.exceptions.NoPermissionError):
        return Unavailable("the Redis user lacks a right that batchline needs")
    full = isinstance(error, redis.exceptions.OutOfMemoryError)
    return Unavailable("Redis is out of memory" if full else "Redis cannot be reached")
