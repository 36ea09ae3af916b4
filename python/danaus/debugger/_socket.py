"""The connection between `danaus debug` and a program.

A debugger runs any code it is given, so this is a Unix socket on which both ends check that the
other belongs to the same user (M4). The "port" only tells programs apart. The program sends lines
of JSON, {"text": ...} to print or {"prompt": ...} to ask, and gets one plain line for each prompt.
"""

import errno
import os
import socket
import struct

from danaus.errors import AuthenticationError

DEFAULT_PORT = 27000
_PORTS_TO_TRY = 1000


def _setting(name: str) -> str | None:
    return os.environ.get(f"DANAUS_DEBUG_SERVER_{name}") or os.environ.get(
        f"MONARCH_DEBUG_SERVER_{name}"
    )


def configured_host() -> str:
    return _setting("HOST") or "localhost"


def configured_port() -> int:
    text = _setting("PORT") or str(DEFAULT_PORT)
    if not text.isdecimal():
        raise ValueError(f"the debug server's port must be a number, not {text!r}")
    return int(text)


def _address(port: int) -> str:
    return f"\0danaus-debug-{os.geteuid()}-{port}"


def is_same_user(connection: socket.socket) -> bool:
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, uid, _ = layout.unpack(credentials)
    return bool(uid == os.geteuid())


def listen(first_port: int) -> tuple[socket.socket, int]:
    """Listens on the first port that no other program of this user has."""
    listener = socket.socket(socket.AF_UNIX)
    for port in range(first_port, first_port + _PORTS_TO_TRY):
        try:
            listener.bind(_address(port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            listener.close()
            raise
        listener.listen()
        return listener, port
    listener.close()
    raise OSError(errno.EADDRINUSE, f"{_PORTS_TO_TRY} debug ports from {first_port} are taken")


def connect(port: int) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_address(port))
        if not is_same_user(connection):
            raise AuthenticationError(f"debug port {port} belongs to another user")
    except BaseException:
        connection.close()
        raise
    return connection
