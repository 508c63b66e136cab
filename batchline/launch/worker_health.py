"""Answers /healthz and /readyz for the workers of one `batchline worker` command."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import psutil

from batchline.store.connection import REDIS_ERRORS, connect
from batchline.store.membership import list_workers


def serve_health(listener: socket.socket, redis_url: str, count: int) -> None:
    """Answer in the background. The `count` workers are this process, or its children."""
    client = connect(redis_url)

    def ready() -> bool:
        host, own = socket.gethostname(), os.getpid()
        pids = {own} if count == 1 else {child.pid for child in psutil.Process(own).children()}
        try:
            workers = [w for w in list_workers(client) if w.host == host and w.pid in pids]
        except REDIS_ERRORS:
            return False
        return len({w.pid for w in workers if w.ready and w.takes_work}) == count

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path == "/healthz":
                self._reply(200, {"status": "alive"})
            elif self.path == "/readyz":
                is_ready = ready()
                self._reply(200 if is_ready else 503, {"ready": is_ready})
            else:
                self.send_error(404)

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, since probes come every few seconds."""

        def _reply(self, status: int, value: object) -> None:
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = ThreadingTCPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket, server.daemon_threads = listener, True
    # A child that outlived its worker would keep the next one from the port.
    os.register_at_fork(after_in_child=listener.close)
    threading.Thread(target=server.serve_forever, name="health", daemon=True).start()
