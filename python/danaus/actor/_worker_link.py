"""The connection to a worker: a process that lends its machine's host agent, over a Unix socket.

It carries only requests for procs and their events. Actors talk to each other directly.
"""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any

from danaus import _actor, _settings
from danaus.actor._errors import encode
from danaus.actor._future import Future, Promise, in_thread
from danaus.actor._ids import ProcId
from danaus.actor._launcher import Event, Request, Watcher
from danaus.actor._process import Process, process
from danaus.errors import AuthenticationError, PeerError, ProtocolError

# Changes whenever the frames do.
_VERSION = 1
_HEAD = struct.Struct("<4sIQ")
_MAGIC = b"DNWK"
_MAX_FRAME_BYTES = 1 << 30
_CREDENTIALS = struct.Struct("iII")
_RETRY_SECONDS = 0.05


def socket_path(address: str) -> str:
    """From `[PROCID@]ipc://PATH` or `inproc://N`. A PATH that begins with @ is abstract."""
    head, _, path = address.partition("://")
    proc_id, _, scheme = head.rpartition("@")
    if proc_id:
        ProcId.from_string(proc_id)
    if scheme == "ipc" and path:
        return "\0" + path[1:] if path.startswith("@") else path
    if scheme == "inproc" and path:
        return f"\0danaus/inproc/{os.getpid()}/{path}"
    if scheme in ("tcp", "tls", "metatls") and path:
        raise NotImplementedError(f"cannot use {address}: workers are reached only by ipc://PATH")
    raise ValueError(f"{address!r} is not a worker's address, such as ipc:///tmp/worker")


class Connection:
    """Frames of pickle, each with at most one descriptor, between processes of one user (M4)."""

    def __init__(self, connected: socket.socket) -> None:
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user = _CREDENTIALS.unpack(credentials)[1]
        if user != os.geteuid():
            connected.close()
            raise AuthenticationError(f"the other end belongs to user {user}, not {os.geteuid()}")
        self._socket = connected
        self._sending = threading.Lock()

    def send(self, frame: object, fd: int | None = None) -> None:
        """A lost connection is left for the receiving thread to find."""
        body = pickle.dumps(frame)
        head = _HEAD.pack(_MAGIC, _VERSION, len(body))
        with self._sending, suppress(OSError):
            socket.send_fds(self._socket, [head], [] if fd is None else [fd], socket.MSG_NOSIGNAL)
            self._socket.sendall(body, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Any, list[int]]:
        """Raises EOFError when the other end has gone."""
        try:
            head, fds, _, _ = socket.recv_fds(self._socket, _HEAD.size, 1)
            for fd in fds:
                os.set_inheritable(fd, False)
            magic, version, size = _HEAD.unpack(head + self._read(_HEAD.size - len(head)))
            if (magic, version) != (_MAGIC, _VERSION) or size > _MAX_FRAME_BYTES:
                raise ProtocolError("the other end is not this version of Danaus")
            return pickle.loads(self._read(size)), fds
        except OSError as error:
            raise EOFError(str(error)) from None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data))):
                raise EOFError("the connection was closed")
            data += piece
        return data

    def hang_up(self) -> None:
        """Ends `receive`, at both ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._socket.close()


class WorkerLink:
    """A `Launcher` for a worker, which may still be starting. Requests wait until it is up."""

    def __init__(self, runtime: Process, address: str) -> None:
        self._runtime = runtime
        self._address = address
        self._path = socket_path(address)
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._backlog: list[tuple[object, int | None]] = []
        self._watchers: dict[int, Watcher] = {}
        self._ending: set[int] = set()
        self._flushes: list[Promise[None]] = []
        self.lost: str | None = None
        self.connected = Promise[bool]()
        self._gone: Future[None] = in_thread(self._run)

    def start(self, request: Request, listener: int, watcher: Watcher) -> None:
        proc = request.options["id"]
        with self._lock:
            if self.lost:
                raise PeerError(self.lost)
            self._watchers[proc] = watcher
            self._runtime.local.watch(proc, lambda event: self.end(proc, event.number))
            self._send(("start", request), listener)

    def end(self, proc: int, grace_ns: int) -> None:
        with self._lock:
            if proc in self._watchers:
                self._ending.add(proc)
                self._send(("end", proc, grace_ns))

    def stream(self, proc: int, on: bool, window_ns: int) -> None:
        self._send(("stream", proc, on, window_ns))

    def flush(self, timeout: float) -> None:
        flushed = Promise[None]()
        with self._lock:
            if self.lost or self._connection is None:
                return
            self._flushes.append(flushed)
            self._send(("flush", timeout))
        with suppress(TimeoutError):
            flushed.exception(timeout)

    def shut_down(self) -> None:
        """Waits until the worker has gone."""
        self._send(("shutdown",))
        self._gone.exception()

    def _send(self, frame: object, fd: int | None = None) -> None:
        with self._lock:
            if self._connection:
                self._connection.send(frame, fd)
            elif not self.lost:
                self._backlog.append((frame, None if fd is None else os.dup(fd)))

    def _dial(self) -> Connection:
        patience = _settings.seconds("mesh_attach_config_timeout")
        deadline = time.monotonic() + patience
        while True:
            attempt = socket.socket(socket.AF_UNIX)
            try:
                attempt.connect(self._path)
                return Connection(attempt)
            except OSError as error:
                attempt.close()
                if time.monotonic() >= deadline:
                    raise PeerError(f"connecting was tried for {patience:g} s: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def _run(self) -> None:
        try:
            connection = self._dial()
            with self._lock:
                self._connection = connection
                self._empty_backlog()
            self.connected.complete(True)
            while True:
                self._on_frame(connection.receive()[0])
        except Exception as error:
            state = "is gone" if self._connection else "cannot be reached"
            self._lose(f"the worker at {self._address} {state}: {error}")

    def _empty_backlog(self) -> None:
        for frame, fd in self._backlog:
            if self._connection:
                self._connection.send(frame, fd)
            if fd is not None:
                os.close(fd)
        self._backlog.clear()

    def _on_frame(self, event: Event | None) -> None:
        if event is None:
            self._flushes.pop(0).complete(None)
            return
        watcher = self._watchers.get(event.proc)
        if event.kind == _actor.PROC_ENDED:
            self._watchers.pop(event.proc, None)
            self._ending.discard(event.proc)
            self._runtime.local.watch(event.proc, None)
            self._runtime.node.proc_ended(event.proc, (event.number, event.text, event.detail))
        if watcher:
            watcher(event)

    def _lose(self, why: str) -> None:
        with self._lock:
            self.lost = why
            connection, self._connection = self._connection, None
            self._empty_backlog()
        if connection:
            connection.close()
        else:
            self.connected.complete(None, PeerError(why))
        for proc in list(self._watchers):
            kind = _actor.STOPPED if proc in self._ending else _actor.DIED
            self._on_frame(Event(_actor.PROC_ENDED, proc, kind, encode(why), b""))
        for flushed in self._flushes:
            flushed.complete(None)


_lock = threading.Lock()


def link_to(address: str, renew: bool = False) -> WorkerLink:
    """This process's link to that worker. With `renew`, one that was lost is tried again."""
    runtime = process()
    with _lock:
        link = runtime.workers.get(address)
        if not isinstance(link, WorkerLink) or (renew and link.lost):
            link = runtime.workers[address] = WorkerLink(runtime, address)
        return link
