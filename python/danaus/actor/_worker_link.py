"""A client's end of its connection to a worker, which lends that machine's host agent.

It carries only requests for procs and their events. Actors talk to each other directly.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from typing import Any

from danaus import _actor, _settings
from danaus.actor._connections import Connection
from danaus.actor._dialers import Dialer
from danaus.actor._errors import encode
from danaus.actor._future import Future, News, Promise, in_thread
from danaus.actor._launcher import Event, Request, Watcher
from danaus.actor._process import Process
from danaus.errors import AuthenticationError, ClosedError, PeerError, ProtocolError

_RETRY_SECONDS = (0.02, 0.5)
# Each attempt gets at least this long, however little of the whole is left.
_ATTEMPT_SECONDS = 1.0


class WorkerLink:
    """A `Launcher` for a worker, which may still be starting. Requests wait until it is up."""

    def __init__(self, runtime: Process, name: str, dialer: Dialer) -> None:
        self.runtime = runtime
        self.dialer = dialer
        self.connected = Promise[bool]()
        self.lost = News()
        self.preempted = News()
        self._name = name
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._backlog: list[tuple[object, int]] = []
        self._watchers: dict[int, Watcher] = {}
        self._ending: set[int] = set()
        self._flushes: deque[Promise[None]] = deque()
        self._loss: str | None = None
        self._is_released = False

    def open(self, was_up: bool, known_loss: str | None) -> None:
        """A worker that was up has no need of time to start."""
        if known_loss:
            self._lose(known_loss, PeerError)
            return
        self.runtime.workers.add(self)
        patience = _settings.seconds("mesh_attach_config_timeout")
        in_thread(lambda: self._run(patience, was_up))

    def reserve(self) -> tuple[int, int]:
        return self.dialer.reserve()

    def start(self, request: Request, listener: int, watcher: Watcher) -> None:
        proc = request.options["id"]
        with self._lock:
            self._watchers[proc] = watcher
            if self._loss:
                self._report_lost(proc, self._loss)
                return
            self.runtime.local.watch(proc, lambda event: self.end(proc, event.number))
            self._send(("start", request), listener)

    def end(self, proc: int, grace_ns: int) -> None:
        with self._lock:
            if proc not in self._watchers:
                return
            self._ending.add(proc)
            if self._connection or grace_ns:
                self._send(("end", proc, grace_ns))
            else:
                self._withdraw(proc)

    def _withdraw(self, proc: int) -> None:
        """A kill need not wait for a worker that may never come."""
        for entry in self._backlog:
            match entry:
                case (("start", Request(options=options)), fd) if options["id"] == proc:
                    self._backlog.remove(entry)
                    _close(fd)
                    break
        self._report_lost(proc, f"it was killed before {self._name} was reached")

    def stream(self, proc: int, on: bool, window_ns: int) -> None:
        self._send(("stream", proc, on, window_ns))

    def flush(self, timeout: float) -> Future[None]:
        flushed = Promise[None]()
        with self._lock:
            if self._connection is None:
                flushed.complete(None)
            else:
                self._flushes.append(flushed)
                self._send(("flush", timeout))
        return flushed

    def shut_down(self) -> None:
        """`lost` resolves once the worker has ended its procs and let go of its clients."""
        self._send(("shutdown",))

    def release(self) -> None:
        """No more procs will be asked for, so it closes after the last. For a finalizer."""
        self._is_released = True
        if self._is_spent() and self._pid == os.getpid() and (connection := self._connection):
            connection.hang_up()

    def _is_spent(self) -> bool:
        return self._is_released and not self._watchers

    def _send(self, frame: object, fd: int = -1) -> None:
        with self._lock:
            if self._connection:
                self._connection.send(frame, fd)
            elif not self._loss:
                self._backlog.append((frame, fd if fd < 0 else os.dup(fd)))

    def _dial(self, patience: float, was_up: bool) -> Connection:
        deadline = time.monotonic() + patience
        pause, longest_pause = _RETRY_SECONDS
        while True:
            try:
                return self.dialer.dial(max(deadline - time.monotonic(), _ATTEMPT_SECONDS))
            except (PeerError, OSError) as error:
                if was_up or self._is_spent():
                    raise
                if time.monotonic() >= deadline:
                    raise PeerError(
                        f"{error} (tried for {patience:g} s: see mesh_attach_config_timeout)"
                    ) from None
            time.sleep(pause)
            pause = min(pause * 1.25, longest_pause)

    def _run(self, patience: float, was_up: bool) -> None:
        try:
            connection = self._dial(patience, was_up)
            with self._lock:
                self._connection = connection
                self._empty_backlog()
            self.connected.complete(True)
            while not self._is_spent():
                self._on_frame(connection.receive()[0])
            raise ClosedError("this process let go of it")
        except Exception as error:
            state = "is gone" if self._connection else "cannot be reached"
            is_refusal = isinstance(error, AuthenticationError | ProtocolError)
            self._lose(f"{self._name} {state}: {error}", type(error) if is_refusal else PeerError)

    def _empty_backlog(self) -> None:
        for frame, fd in self._backlog:
            if self._connection:
                self._connection.send(frame, fd)
            _close(fd)
        self._backlog.clear()

    def _on_frame(self, frame: Any) -> None:
        match frame:
            case Event():
                self._on_event(frame)
            case ("flushed",):
                self._flushes.popleft().complete(None)
            case ("preempted", why):
                self.preempted.tell(f"{self._name} {why}")
            case ("leaving", why):
                raise EOFError(f"it {why}")

    def _on_event(self, event: Event) -> None:
        if event.kind != _actor.PROC_ENDED:
            watcher = self._watchers.get(event.proc)
        elif watcher := self._watchers.pop(event.proc, None):
            self._ending.discard(event.proc)
            self.runtime.local.watch(event.proc, None)
            self.runtime.node.proc_ended(event.proc, (event.number, event.text, event.detail))
        if watcher:
            watcher(event)

    def _report_lost(self, proc: int, why: str) -> None:
        kind = _actor.STOPPED if proc in self._ending else _actor.DIED
        self._on_event(Event(_actor.PROC_ENDED, proc, kind, encode(why), b""))

    def _lose(self, why: str, kind: type[Exception]) -> None:
        with self._lock:
            self._loss = why
            connection, self._connection = self._connection, None
            self._empty_backlog()
        self.runtime.workers.discard(self)
        self.lost.tell(why)
        for proc in list(self._watchers):
            self._report_lost(proc, why)
        while self._flushes:
            self._flushes.popleft().complete(None)
        if connection:
            connection.close()
        else:
            self.dialer.give_up(why)
            self.connected.complete(None, kind(why))


def _close(fd: int) -> None:
    if fd >= 0:
        os.close(fd)
