"""Runs code with Django set up for one home, each time in a fork, which saves a second of imports.

As a program it listens on the socket that its argument names.
"""

import json
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import traceback


def run(address, code):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(200)
        connection.connect(address)
        connection.sendall(code.encode())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reply:
            return subprocess.CompletedProcess(code, *json.load(reply))


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        outputs = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        for number, output in enumerate(outputs, 1):
            os.dup2(output.fileno(), number)
        status = 0
        try:
            exec(self.rfile.read(), {"__name__": "__main__"})
        except SystemExit as stop:
            status = stop.code or 0
        except Exception:
            traceback.print_exc()
            status = 1
        for file in (sys.stdout, sys.stderr):
            file.flush()
        for output in outputs:
            output.seek(0)
        self.wfile.write(json.dumps([status, *(output.read() for output in outputs)]).encode())


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 100


if __name__ == "__main__":
    from batchline.cli import setup_django

    setup_django()
    import batchline.client.management  # noqa: F401
    import registry.local
    import registry.sources  # noqa: F401

    server = _Server(sys.argv[1], _Handler)
    print("listening", flush=True)
    server.serve_forever()
