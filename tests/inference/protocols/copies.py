"""Print the most memory that the ASGI application holds during one binary request.

Run in a process of its own, with a key and a model as arguments.
"""

import asyncio
import json
import sys
import tracemalloc

import numpy as np
import uvloop

from batchline.asgi import application
from tests.support.wire import v2_binary

IMAGE = np.ones((1, 3 * 224 * 224), np.float32)
BODY, JSON_LENGTH = v2_binary({"x": IMAGE})
CHUNK_BYTES = 2**16


async def request(key, model):
    headers = {
        "authorization": f"Bearer {key}",
        "content-length": len(BODY),
        "inference-header-content-length": JSON_LENGTH,
    }
    scope = {"type": "http", "method": "POST", "path": f"/v2/models/{model}/infer"}
    scope["headers"] = [(name.encode(), str(value).encode()) for name, value in headers.items()]
    starts = list(range(0, len(BODY), CHUNK_BYTES))
    sent = []

    async def receive():
        if not starts:
            await asyncio.Future()
        # A new object for each chunk, as a server makes them, so that the body itself counts.
        start = starts.pop(0)
        chunk = BODY[start : start + CHUNK_BYTES]
        return {"type": "http.request", "body": chunk, "more_body": bool(starts)}

    async def send(message):
        sent.append(message)

    await application(scope, receive, send)
    return json.loads(sent[1]["body"])


async def main():
    await request(*sys.argv[1:])
    peaks = []
    for _ in range(3):
        tracemalloc.start()
        reply = await request(*sys.argv[1:])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The least of three, since the process's background work may add to any one.
    print(json.dumps({"reply": reply, "copies": min(peaks) / IMAGE.nbytes}))


uvloop.run(main())
