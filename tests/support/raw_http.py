"""HTTP by hand, for what a client library would not send."""

import http.client
import socket


def connect(web):
    return socket.create_connection(("127.0.0.1", web.port), 60)


def head(method, path, key, *more):
    lines = [f"{method} {path} HTTP/1.1", "Host: a", f"Authorization: Bearer {key}", *more]
    return "\r\n".join([*lines, "", ""]).encode()


def read_reply(file):
    """The status and the body."""
    status = int(file.readline().split()[1])
    return status, file.read(int(http.client.parse_headers(file).get("content-length", 0)))


def read_to_end(connection):
    """Return once the server has closed the connection, in whatever way."""
    try:
        return connection.makefile("rb").read()
    except ConnectionResetError:
        return b""
