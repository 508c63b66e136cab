"""Opens and checks the server's ports, before anything else starts."""

import errno
import socket
from importlib.util import find_spec

from batchline.core.errors import BatchlineError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    """Return a listening socket, or raise an error that names `option` if the port is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(
            address, family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except (socket.gaierror, ValueError) as error:
        raise BatchlineError(f"{host!r} is not an address of this machine", "--host") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use; stop what holds it, or choose another with {option}"
            raise BatchlineError(message) from error
        reason = str(error.strerror).partition(" (")[0]
        raise BatchlineError(f"cannot listen on {host} port {port}: {reason}") from error


def check_grpc(host: str, port: int | None) -> None:
    """Raise an error if gRPC is not installed, or if its port is in use.

    gRPC opens its own socket, and would silently share a port with another gRPC server.
    """
    if port is None:
        return
    if not all(map(find_spec, ("grpc", "grpc_health", "grpc_reflection"))):
        raise BatchlineError('needs the grpc extra: uv pip install ".[grpc]"', "--grpc-port")
    listen(host, port, "--grpc-port").close()


def local_url(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
