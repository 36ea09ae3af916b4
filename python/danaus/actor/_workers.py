"""Serving a machine as a host, and attaching to machines that do."""

from __future__ import annotations

import os
import socket
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from danaus import _actor, _settings
from danaus._settings import ChannelTransport
from danaus.actor._context import current_rank, this_host
from danaus.actor._errors import encode
from danaus.actor._future import Future, in_thread
from danaus.actor._host_mesh import Attachment, HostMesh
from danaus.actor._launcher import Event, Request
from danaus.actor._process import is_started, process
from danaus.actor._worker_link import Connection, link_to, socket_path
from danaus.errors import AuthenticationError, ProtocolError
from danaus.mesh import Extent, Shape

_TRUST = "trust_all_connections"


class _Client:
    """One attachment, as its worker sees it. Its procs end when it does (S2)."""

    def __init__(self, connection: Connection, shut_down: Callable[[], None]) -> None:
        self._connection = connection
        self._shut_down = shut_down
        self._launcher = process().local
        self._procs: set[int] = set()

    def serve(self) -> None:
        try:
            with suppress(EOFError, ProtocolError):
                while True:
                    self._handle(*self._connection.receive())
        finally:
            for proc in list(self._procs):
                self._launcher.end(proc, 0)
            self._connection.close()

    def _handle(self, frame: tuple[object, ...], fds: list[int]) -> None:
        match frame:
            case ("start", Request() as request):
                self._start(request, fds[0])
            case ("end", int(proc), int(grace_ns)):
                self._launcher.end(proc, grace_ns)
            case ("stream", int(proc), on, int(window_ns)):
                self._launcher.stream(proc, bool(on), window_ns)
            case ("flush", float(timeout)):
                self._launcher.flush(timeout)
                self._connection.send(None)
            case ("shutdown",):
                self._shut_down()

    def _start(self, request: Request, listener: int) -> None:
        proc = request.options["id"]
        self._procs.add(proc)
        try:
            self._launcher.start(request, listener, self._relay)
        except Exception as error:
            text = encode(f"proc {request.options['name']} could not be started: {error}")
            self._relay(Event(_actor.PROC_ENDED, proc, _actor.DIED, text, b""))
        finally:
            os.close(listener)

    def _relay(self, event: Event) -> None:
        if event.kind == _actor.PROC_ENDED:
            self._procs.discard(event.proc)
        self._connection.send(event)


def _remove_if_abandoned(path: str) -> None:
    """A worker that was killed leaves its socket's file behind."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


def _listen(address: str) -> Future[None]:
    """Serves attachments from threads, until one asks for a shutdown."""
    path = socket_path(address)
    _remove_if_abandoned(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
    except OSError as error:
        listener.close()
        raise OSError(error.errno, f"cannot listen at {address}: {error}") from None
    listener.listen()
    return in_thread(partial(_accept, listener, None if path[0] == "\0" else os.path.abspath(path)))


def _accept(listener: socket.socket, file: str | None) -> None:
    clients: dict[Connection, threading.Thread] = {}
    shutdown = threading.Event()

    def shut_down() -> None:
        shutdown.set()
        with suppress(OSError):  # Another client asked first.
            listener.shutdown(socket.SHUT_RDWR)

    try:
        while True:
            with suppress(AuthenticationError):
                connection = Connection(listener.accept()[0])
                clients = {each: thread for each, thread in clients.items() if thread.is_alive()}
                serve = _Client(connection, shut_down).serve
                clients[connection] = threading.Thread(target=serve, name="danaus-client")
                clients[connection].start()
    except OSError:
        if not shutdown.is_set():
            raise
    finally:
        listener.close()
        if file:
            with suppress(OSError):
                os.unlink(file)
        for connection, thread in clients.items():
            connection.hang_up()
            thread.join()


def _check_trust(private_key: object, ca: object) -> None:
    if private_key is not None or ca != _TRUST:
        raise NotImplementedError(
            f"private_key must be None and ca {_TRUST!r}: a worker admits its own user only"
        )


def start_worker_loop_forever(
    *, private_key: object = None, ca: object, address: str
) -> Future[None]:
    """Serves this machine as a host, to this user. Resolves when a client shuts it down."""
    _check_trust(private_key, ca)
    return _listen(address)


def run_worker_loop_until_shutdown(*, private_key: object = None, ca: object, address: str) -> None:
    """As `start_worker_loop_forever`, and waits."""
    start_worker_loop_forever(private_key=private_key, ca=ca, address=address).get()


def run_worker_loop_forever(*, private_key: object = None, ca: object, address: str) -> NoReturn:
    """As `run_worker_loop_until_shutdown`, and then exits."""
    run_worker_loop_until_shutdown(private_key=private_key, ca=ca, address=address)
    sys.exit(0)


def attach_to_workers(
    *,
    private_key: object = None,
    ca: object,
    workers: Sequence[str | Future[str]],
    name: str | None = None,
) -> HostMesh:
    """A mesh with one dimension, "hosts", of workers that may still be starting."""
    _check_trust(private_key, ca)
    if isinstance(workers, str) or not workers:
        raise ValueError(f"workers must be a list of at least one address, not {workers!r}")
    for worker in workers:
        if not isinstance(worker, Future):
            link_to(worker, renew=True)
    shape = Shape.from_extent(Extent(["hosts"], [len(workers)]))
    hosts = HostMesh(Attachment(list(workers)), None, shape)
    hosts._owns = True
    return hosts


def _become_worker(addresses: list[str]) -> None:
    _listen(addresses[current_rank().rank])


def hosts_from_config(name: str) -> HostMesh:
    """Starts two workers on this machine, and attaches to them."""
    addresses = [f"ipc://@danaus/worker/{os.urandom(8).hex()}" for _ in range(2)]
    workers = this_host().spawn_procs({"hosts": 2}, partial(_become_worker, addresses), name)
    hosts = attach_to_workers(ca=_TRUST, workers=addresses)
    hosts._attachment.workers = workers
    return hosts


_enabled: object = None


def enable_transport(transport: ChannelTransport | str) -> None:
    """Chooses how the client listens, before any other use of the API.

    Processes on one machine use shared memory whatever it is, and nothing listens on a network.
    """
    global _enabled
    chosen = _settings.checked("default_transport", transport)
    if _enabled is not None and chosen != _enabled:
        raise RuntimeError(f"cannot enable {chosen}: {_enabled} is already enabled")
    if _enabled is None and is_started():
        raise RuntimeError("enable_transport must come before any other use of the API")
    _enabled = _settings.overrides["default_transport"] = chosen


def attach(addr: str) -> None:
    """Checks the address. A client on its workers' machine needs no route through one of them."""
    if is_started():
        raise RuntimeError("attach must come before any other use of the API")
    socket_path(addr)
