import asyncio
from unittest.mock import Mock

import uvicorn
from uvicorn.server import ServerState

from inference.http.fastpath.parser import FastPathProtocol

REQUEST = b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: 0\r\n\r\n"


def test_a_client_that_does_not_read_its_replies_is_not_read_either():
    async def send_three():
        config = uvicorn.Config("batchline.asgi:application", ws="none", log_config=None)
        protocol = FastPathProtocol(config, ServerState(), {})
        transport = Mock(**{"is_closing.return_value": False, "get_extra_info.return_value": None})
        protocol.connection_made(transport)
        for count in (1, 1000, 1000):
            protocol.data_received(REQUEST * count)
            await asyncio.sleep(0.01)
            protocol.pause_writing()
        counts = transport.write.call_count, transport.pause_reading.call_count
        protocol.connection_lost(None)
        return counts

    assert asyncio.run(send_three()) == (1, 1)
