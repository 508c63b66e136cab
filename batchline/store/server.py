"""What Redis says of itself."""

import time
from typing import Any

from batchline.store.connection import connect


def server_info(url: str) -> dict[str, Any]:
    """The reply to INFO, once Redis has loaded its data."""
    with connect(url) as client:
        while True:
            info: Any = client.info()
            if not info.get("loading"):
                return dict(info)
            time.sleep(0.2)
