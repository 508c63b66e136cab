"""What Redis says of itself."""

import time
from typing import Any

import redis

from batchline.store.connection import connect


def read_info(client: redis.Redis, *sections: str) -> dict[str, Any]:
    """The reply to INFO. It is empty if the user lacks that right, or the command is disabled."""
    try:
        info: Any = client.info(*sections)
    except redis.ResponseError as error:
        if isinstance(error, redis.exceptions.NoPermissionError) or "unknown command" in str(error):
            return {}
        raise
    return dict(info)


def server_info(url: str) -> dict[str, Any]:
    """`read_info`, once Redis has loaded its data."""
    with connect(url) as client:
        while (info := read_info(client)).get("loading"):
            time.sleep(0.2)
        if not info:
            # The one other way to tell an old Redis: before 7, no script has a first line like it.
            client.eval("#!lua flags=no-writes\nreturn 1", 0)
        return info
