"""The listening socket. It is opened before the model loads, so that a busy port fails at once."""

import errno
import os
import socket

from pintpot.errors import SettingsError


def listen(host: str, port: int) -> socket.socket:
    """Connections wait in the socket's backlog until a server takes it."""
    if not 0 <= port <= 65535:
        raise SettingsError(f"--port {port} is out of range. Use 1 to 65535, or 0 for any.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        raise SettingsError(
            f"--host '{host}' is not an address. Use 127.0.0.1, or 0.0.0.0 for every interface."
        ) from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # asyncio turns off Nagle's delay only where the socket names its protocol.
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # a restart need not wait for the last run's connections to expire
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is already in use. Stop the program that holds it, or "
                "choose another with --port."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or "
            "--port."
        ) from None
    return listener


def url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
