"""The two ways to reach a worker: by a Unix socket on this machine, and through the gateways."""

from __future__ import annotations

import select
import socket
import threading
import time
from typing import Protocol

import danaus
from danaus import _actor, _link, _settings
from danaus._settings import ChannelTransport
from danaus.actor._addresses import TcpAddress, Trust, parse
from danaus.actor._connections import VERSION, Connection, PortConnection, SocketConnection
from danaus.actor._errors import Account, ActorError
from danaus.actor._lending import welcome
from danaus.actor._process import Process
from danaus.actor._tunnel import Tunnel, leads_back
from danaus.errors import DanausError, PeerError, ProtocolError

_tunnels_lock = threading.Lock()
_LONGEST_POLL_MS = 2**31 - 1


def _no_answer(seconds: float) -> DanausError:
    return DanausError(f"it did not answer within host_spawn_ready_timeout ({seconds:g} s)")


class Dialer(Protocol):
    # The worker's node, once that is known, if it is the gateway of its procs.
    gateway: int

    def reserve(self) -> tuple[int, int]:
        """The id of a proc to come there, and its listener or -1."""

    def dial(self, timeout: float) -> Connection:
        """One attempt. After a PeerError or an OSError, another may succeed."""

    def give_up(self, why: str) -> None: ...


class UnixDialer:
    gateway = 0

    def __init__(self, runtime: Process, path: str) -> None:
        self._path = path
        self._patience = _settings.limit("host_spawn_ready_timeout")
        self.reserve = runtime.node.reserve

    def dial(self, timeout: float) -> Connection:
        attempt = socket.socket(socket.AF_UNIX)
        try:
            attempt.connect(self._path)
            connection = SocketConnection(attempt)
            greeting = select.poll()
            greeting.register(attempt, select.POLLIN)
            if not greeting.poll(min(self._patience * 1000, _LONGEST_POLL_MS)):
                raise _no_answer(self._patience)
            connection.receive()
        except BaseException:
            attempt.close()
            raise
        return connection

    def give_up(self, why: str) -> None:
        """Closing their listeners is all that its procs need."""


def _listen_as_chosen(runtime: Process, trust: Trust) -> None:
    """Otherwise a client listens on the address from which it dials."""
    chosen = _settings.value("default_transport")
    if chosen is ChannelTransport.TcpWithLocalhost:
        chosen = "tcp://127.0.0.1:0"
    place = parse(chosen) if isinstance(chosen, str) else None
    if isinstance(place, TcpAddress) and runtime.is_client:
        runtime.listen(place, trust, only_first=True)


class GatewayDialer:
    """For a node that this program knows already: a worker's, or else the controller's."""

    def __init__(self, runtime: Process, gateway: int, is_worker: bool) -> None:
        self.gateway = gateway
        self._node = runtime.node
        self._is_worker = is_worker
        self._patience = _settings.limit("host_spawn_ready_timeout")

    def reserve(self) -> tuple[int, int]:
        return self._node.proc_id(self.gateway), -1

    def dial(self, timeout: float) -> Connection:
        port = self._node.open_port()
        return PortConnection(port, self._greet(port))

    def _greet(self, port: _actor.Port) -> _actor.Address:
        greeting = (VERSION, danaus.__version__, port.address, self._is_worker)
        call = _actor.Route((self.gateway,), _actor.ROOT_PORT).call(
            self._node.root, (welcome, greeting)
        )
        deadline = time.monotonic() + self._patience
        while not call.wait(max(deadline - time.monotonic(), 0)):
            if time.monotonic() >= deadline:
                raise _no_answer(self._patience)
        try:
            replies = call.values()
        except ActorError as refusal:
            kind = ProtocolError if isinstance(refusal.exception, ProtocolError) else DanausError
            raise kind(str(refusal.exception)) from None
        if replies is None:
            failure = call.failure()
            raise DanausError(Account.of_cause("it", failure[1]).cause if failure else "it closed")
        theirs: _actor.Address = replies[0]
        return theirs

    def give_up(self, why: str) -> None:
        """The link itself reports the end of its procs."""


class TcpDialer(GatewayDialer):
    """For a worker that is known only by its HOST:PORT."""

    def __init__(self, runtime: Process, address: str, trust: Trust) -> None:
        super().__init__(runtime, 0, is_worker=True)
        self._runtime = runtime
        self._address = address
        self._trust = trust
        self._host = self._node.new_host()

    def reserve(self) -> tuple[int, int]:
        return self._node.proc_id(self._host), -1

    def dial(self, timeout: float) -> Connection:
        _listen_as_chosen(self._runtime, self._trust)
        via = self._runtime.via
        if via is None or via == self._address:
            self.gateway = self._locate(self._host, self._address, timeout)
            _link.interface(self._address)
        else:
            self.gateway = self._locate_through(via, timeout)
        return super().dial(timeout)

    def _locate(self, host: int, address: str, timeout: float) -> int:
        return self._node.locate(host, address, timeout, self._trust.key_file, self._trust.everyone)

    def _locate_through(self, via: str, timeout: float) -> int:
        try:
            with self._runtime.naming_host() as host:
                first = self._locate(host, via, timeout)
            is_first = leads_back(self._node, first, self._address, timeout)
            return self._locate(
                self._host, via if is_first else self._tunnel(first).entrance, timeout
            )
        except (PeerError, OSError) as error:
            raise PeerError(f"by way of {via}: {error}") from None

    def _tunnel(self, first: int) -> Tunnel:
        with _tunnels_lock:
            tunnel = self._runtime.tunnels.get(self._address)
            if tunnel and tunnel.is_open and tunnel.via == first:
                return tunnel
            if tunnel:
                tunnel.close()
            tunnel = self._runtime.tunnels[self._address] = Tunnel(self._node, first, self._address)
            return tunnel

    def give_up(self, why: str) -> None:
        self._node.abandon_host(self._host, why)
