"""Where a worker listens, and what it does about signals."""

from __future__ import annotations

import os
import signal
import socket
import stat
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address

from danaus import _link
from danaus.actor import _addresses, _shelter
from danaus.actor._addresses import TcpAddress, Trust
from danaus.actor._connections import SocketConnection
from danaus.actor._future import Future, Promise, in_thread
from danaus.actor._lending import Lender
from danaus.actor._process import is_started, process, shutdown_context
from danaus.errors import AuthenticationError, ClosedError, PeerError


class Server:
    """Serves from threads until a client asks for a shutdown. Clients use `address`."""

    def __init__(self, address: str, trust: Trust, is_dedicated: bool = False) -> None:
        place = _addresses.parse(address)
        self.address = address
        self.lender = Lender(process(), "its worker", is_dedicated)
        self.ended: Future[None] = self.lender.left
        try:
            if isinstance(place, TcpAddress):
                self._listen_on_network(place, trust)
            else:
                self._listen_on_machine(place.path)
        except (OSError, PeerError) as error:
            number = getattr(error, "errno", None)
            text = f"cannot listen at {address}: {error}"
            raise (OSError(number, text) if number else OSError(text)) from None
        self.lender.name = f"the worker at {self.address}"

    def _listen_on_network(self, place: TcpAddress, trust: Trust) -> None:
        runtime = self.lender.runtime
        if not runtime.is_client:
            raise RuntimeError("a proc cannot be a worker over TCP: start a process of its own")
        if runtime.lender:
            raise RuntimeError("a process can be a worker over TCP only once")
        # Before the first client can come.
        with self.lender.changed:
            runtime.lender, self.lender.trust = self.lender, trust
            try:
                dialed = runtime.listen(place, trust)
                self.lender.env = _environment(place, dialed, trust)
            except BaseException:
                runtime.lender = None
                raise
        self.address = f"tcp://{dialed}"
        if place.fd < 0 and _is_hidden_loopback(place.bind):
            name, _, port = place.bind.rpartition(":")
            warnings.warn(
                f"{name} means loopback on this machine, so no other can reach the worker: listen "
                f"at tcp://0.0.0.0:{port}",
                stacklevel=1,
            )

    def _listen_on_machine(self, path: str) -> None:
        _remove_if_abandoned(path)
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(path)
        except OSError:
            listener.close()
            raise
        listener.listen()
        file = None if path[0] == "\0" else os.path.abspath(path)
        accepting = in_thread(partial(self._accept, listener))

        def close() -> None:
            self.lender.left.get()
            listener.shutdown(socket.SHUT_RDWR)
            accepting.exception()
            listener.close()
            if file:
                with suppress(OSError):
                    os.unlink(file)

        self.ended = in_thread(close)

    def _accept(self, listener: socket.socket) -> None:
        try:
            while True:
                with suppress(AuthenticationError):
                    connection = SocketConnection(listener.accept()[0])
                    connection.send(("welcome",))
                    try:
                        self.lender.admit(connection)
                    except ClosedError:
                        connection.close()
        except OSError as error:
            self.lender.leave(f"cannot accept clients: {error}")


def _remove_if_abandoned(path: str) -> None:
    """A worker that was killed leaves its socket's file behind."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


def _own_ip(host_and_port: str) -> str | None:
    """None for a wildcard, and for an address that only leads here, as through a NAT."""
    with suppress(OSError, ValueError, KeyError, PeerError):
        found = socket.getaddrinfo(_addresses.host_of(host_and_port), 0, type=socket.SOCK_STREAM)
        for *_, (ip, *_) in found:
            if ip not in ("0.0.0.0", "::") and _link.interface_name(str(ip)):
                return str(ip)
    return None


def _is_hidden_loopback(host_and_port: str) -> bool:
    """Debian and Ubuntu resolve a machine's own name to 127.0.1.1."""
    name, ip = _addresses.host_of(host_and_port), _own_ip(host_and_port)
    return bool(ip and ip != name and "localhost" not in name and ip_address(ip).is_loopback)


def _environment(place: TcpAddress, dialed: str, trust: Trust) -> dict[str, str]:
    """What lets a proc's collectives and transfers reach other hosts."""
    interface = _link.interface() or _own_ip(place.bind)
    if not interface and not _is_hidden_loopback(dialed):
        interface = _own_ip(dialed)
    env = {"DANAUS_INTERFACE": interface or _link.guess_interface()}
    if trust.everyone:
        return env | {"DANAUS_TRUST_ALL_CONNECTIONS": "1"}
    return env | {"DANAUS_KEY_FILE": trust.key_file or os.path.abspath(_link.key_file())}


@contextmanager
def _notices(act: Callable[[str], object]) -> Iterator[None]:
    """Only the main thread can take signals. In another they keep their effect."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, _frame: object) -> None:
        act(f"was preempted by {signal.Signals(number).name}")

    before = {number: signal.signal(number, handle) for number in _shelter.NOTICES}
    was_sheltered = _shelter.VARIABLE in os.environ
    os.environ[_shelter.VARIABLE] = "1"
    try:
        yield
    finally:
        if not was_sheltered:
            del os.environ[_shelter.VARIABLE]
        for number, handler in before.items():
            signal.signal(number, handler)


def serve(
    address: str, trust: Trust, grace: float, on_listening: Callable[[str], object] | None = None
) -> None:
    """Until a shutdown, or until a notice and then the end of the procs or of `grace` seconds."""
    is_dedicated = not is_started()
    servers = Promise[Server]()

    def give_notice(why: str) -> None:
        servers.get().lender.give_notice(why, grace)

    with _notices(lambda why: in_thread(partial(give_notice, why))):
        try:
            servers.complete(server := Server(address, trust, is_dedicated))
            if on_listening:
                on_listening(server.address)
            try:
                server.ended.get()
            except KeyboardInterrupt:
                server.lender.leave("was interrupted")
                server.ended.get()
                raise
        finally:
            if is_dedicated:
                shutdown_context().get()
