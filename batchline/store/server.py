"""Reads the Redis server's own status, from INFO."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from batchline.store import keys
from batchline.store.connection import REDIS_ERRORS, connect


def read_info(client: redis.Redis, *sections: str) -> dict[str, Any]:
    """Return the reply to INFO, or {} if the user lacks that right or the command is disabled."""
    try:
        info: Any = client.info(*sections)
    except redis.ResponseError as error:
        if isinstance(error, redis.exceptions.NoPermissionError) or "unknown command" in str(error):
            return {}
        raise
    return dict(info)


def find_twins(urls: Sequence[str]) -> tuple[str, str] | None:
    """Return two of these URLs that name the same database of the same Redis, if any do."""
    probe = keys.probe(secrets.token_hex(8))
    for position, url in enumerate(urls):
        with suppress(*REDIS_ERRORS), connect(url) as client:
            earlier: Any = client.set(probe, position, ex=60, get=True)
            if earlier:
                return urls[int(earlier)], url
    return None


def server_info(url: str) -> dict[str, Any]:
    """Return the reply to INFO, once Redis has loaded its data and shown that it runs scripts."""
    with connect(url) as client:
        while (info := read_info(client)).get("loading"):
            time.sleep(0.2)
        # Raises if the user may run no script, or if Redis is older than 7 and so knows no flags.
        client.eval("#!lua flags=no-writes\nreturn 1", 0)
        return info
