"""A server that takes callbacks and webhooks, or stands in for any other."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.processes import wait_until

# As an answer: close the connection and say nothing.
HANG_UP = None


class Message(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Use it in a `with`. It gives `answers` in turn, and then 200.

    An answer is a status, `(status, headers, body)`, HANG_UP, or a function that takes the handler
    and returns one of those.
    """

    request_queue_size = 128

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = list(answers)
        self.messages = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def wait(self, count):
        wait_until(lambda: len(self.messages) >= count, f"{count} messages")
        return self.messages


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.message = Message(self.command, self.path, headers, body)
        answer = self.server.answers.pop(0) if self.server.answers else 200
        self.server.messages.append(self.message)
        with suppress(ConnectionError):
            if (answer := answer(self) if callable(answer) else answer) is HANG_UP:
                return
            status, headers, body = (answer, {}, b"") if isinstance(answer, int) else answer
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass
