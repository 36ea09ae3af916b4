"""Reaching a worker through another, for a client that can dial only that one.

The client's node dials a port on its own loopback. Those bytes travel as messages to the first
worker, which dials the second. The two ends still authenticate each other and encrypt (M4).
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from danaus import _actor
from danaus.actor._addresses import Trust, host_of
from danaus.actor._errors import ActorError
from danaus.actor._future import in_thread
from danaus.actor._process import process

R = TypeVar("R")

_CONNECT_SECONDS = 10.0
# A node needs one, and a second while it replaces that. Any user of this machine can connect (M3).
_CONNECTIONS = 8


def _splice(connected: socket.socket, port: _actor.Port, other: _actor.Address) -> None:
    with connected:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        watch = port.node.watch(other[0])
        watch.notify(port, 0)
        outward = in_thread(partial(_actor.pump_out, port, connected.fileno(), other))
        _actor.pump_in(port, connected.fileno())
        with suppress(OSError):
            connected.shutdown(socket.SHUT_RDWR)
        outward.get()


def _ask(node: _actor.Node, via: int, function: Callable[..., R], *args: object) -> R:
    call = _actor.Route((via,), _actor.ROOT_PORT).call(node.root, (function, args))
    while not call.wait(None):
        pass
    try:
        replies = call.values()
    except ActorError as error:
        raise error.exception from None
    if replies is None:
        raise ConnectionRefusedError("that worker is gone")
    reply: R = replies[0]
    return reply


def _identify(address: str, timeout: float) -> int:
    """Runs in the first worker, with its key."""
    runtime = process()
    everyone, key_file = runtime.lender.trust if runtime.lender else Trust()
    with runtime.naming_host() as host:
        return runtime.node.locate(host, address, timeout, key_file, everyone)


def leads_back(node: _actor.Node, via: int, address: str, timeout: float) -> bool:
    """Whether that is another address of the first worker, which must not be carried by itself."""
    return _ask(node, via, _identify, address, timeout) == via


def _dial_for(client: _actor.Address, address: str) -> _actor.Address:
    """Runs in the first worker."""
    target = (host_of(address), int(address.rpartition(":")[2]))
    connected = socket.create_connection(target, _CONNECT_SECONDS)
    port = process().node.open_port()
    in_thread(partial(_splice, connected, port, client))
    return port.address


class Tunnel:
    """Leads from `entrance` to `address`, by way of the node `via`, until that refuses or ends."""

    def __init__(self, node: _actor.Node, via: int, address: str) -> None:
        self.via = via
        self.is_open = True
        self._node = node
        self._address = address
        self._room = threading.Semaphore(_CONNECTIONS)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.entrance = f"127.0.0.1:{self._listener.getsockname()[1]}"
        in_thread(self._accept)

    def close(self) -> None:
        self.is_open = False
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while self._room.acquire():
                in_thread(partial(self._carry, self._listener.accept()[0]))

    def _carry(self, accepted: socket.socket) -> None:
        port = self._node.open_port()
        try:
            other = _ask(self._node, self.via, _dial_for, port.address, self._address)
            _splice(accepted, port, other)
        except ConnectionRefusedError:
            # So the node is refused in turn, which tells it that this is no mere silence.
            self.close()
        finally:
            accepted.close()
            self._room.release()
