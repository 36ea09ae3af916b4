"""`danaus debug`: a terminal on the actors that are parked at a breakpoint."""

import json
import socket
from contextlib import suppress
from typing import Annotated

import typer

from danaus.debugger import _socket
from danaus.errors import AuthenticationError, UsageError


def _connect(host: str | None, port: int | None) -> socket.socket:
    host = host or _socket.configured_host()
    if host not in ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::", socket.gethostname()):
        raise UsageError(f"the debugger serves only its own machine: run this command on {host}")
    try:
        port = _socket.configured_port() if port is None else port
        return _socket.connect(port)
    except ConnectionRefusedError:
        raise UsageError(f"no program of yours has hit a breakpoint on port {port}") from None
    except (OSError, ValueError, AuthenticationError) as error:
        raise UsageError(str(error)) from None


def command(
    host: Annotated[str | None, typer.Option(help="This machine's name.")] = None,
    port: Annotated[int | None, typer.Option(help="The port that the program printed.")] = None,
) -> None:
    """Debug the actors that are parked at a breakpoint()."""
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` history and editing)

    connection = _connect(host, port)
    with connection, connection.makefile("rb") as messages, suppress(EOFError, ConnectionError):
        for message in map(json.loads, messages):
            if "prompt" in message:
                connection.sendall(input(message["prompt"]).encode() + b"\n")
            else:
                print(message["text"], end="", flush=True)
